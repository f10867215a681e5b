"""Latent-state models, the class of mex-pomdp and mex-psr. docs/memory.md explains it."""
