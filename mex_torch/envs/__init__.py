"""Making, calling and restoring environments."""
