"""Everything that knows hook names, padding and model families."""
