"""A run: the loop, its folder, and what it reports."""
