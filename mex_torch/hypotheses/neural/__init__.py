"""The class of mex-mb where states are many: an ensemble of networks. docs/model-based.md explains it."""
