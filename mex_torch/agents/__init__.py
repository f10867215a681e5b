"""An agent is a hypothesis class, a rule and its experience."""
