"""The heads paper (Yin, Han and Li, arXiv 2606.28153). Equation, figure and table numbers here are its own."""
