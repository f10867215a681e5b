"""The class of mex-mb where states are few: a categorical model. docs/model-based.md explains it."""
