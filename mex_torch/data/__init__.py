"""What an agent remembers: transitions, their counts, and their scales."""
