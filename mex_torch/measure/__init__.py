"""Measurements of a policy."""
