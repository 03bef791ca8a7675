"""Prompts, attack pairs and the starter sets."""
