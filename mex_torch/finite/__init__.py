"""The rules on a finite class, where they are exact. docs/rules.md shows them at work."""

from mex_torch.finite.learning import learn

__all__ = ["learn"]
