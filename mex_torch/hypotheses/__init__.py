"""Hypothesis classes. Each says what V, L and the policy are; none sees η."""
