"""The built-in tasks, which `envs/registry.py` gives their ids."""
