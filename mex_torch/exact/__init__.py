"""Exact tools for POMDPs and PSRs, in float64. docs/pomdps.md shows them at work."""

from mex_torch.exact.limits import TooLarge
from mex_torch.exact.mdp import MDP
from mex_torch.exact.planning import policy_value, solve
from mex_torch.exact.pomdp import POMDP
from mex_torch.exact.pomdp_file import read_pomdp
from mex_torch.exact.psr import PSR, to_psr

__all__ = ["MDP", "POMDP", "PSR", "TooLarge", "policy_value", "read_pomdp", "solve", "to_psr"]
