"""Rules turn the V and L of any hypothesis class into a step."""
