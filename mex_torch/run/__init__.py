"""A run: an agent, its envs and its folder."""
