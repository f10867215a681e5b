"""Environments, and the adapter between their spaces and an agent."""
