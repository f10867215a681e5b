"""The adapters between Gymnasium's spaces and an agent. They are all that a learner knows of an env."""
