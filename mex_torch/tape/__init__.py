"""An update is recorded once, as a list of kernels, and then replayed. docs/speed.md says why and how."""
