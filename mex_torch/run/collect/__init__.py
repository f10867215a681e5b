"""Stepping one env or many for an agent."""
