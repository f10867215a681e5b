"""The theory's measures of hardness, for finite classes, in float64.

A policy is greedy, and breaks ties uniformly. Where the state is hidden, a history takes its place. With the
kind "q-type", a hypothesis is judged on the states and actions of another's policy. With "v-type" it is
judged on that policy's states, but at its own actions.
"""

from mex_torch.complexity.bilinear import bilinear_rank, information_gain
from mex_torch.complexity.checks import bellman_completeness, realizability, regular_psr, sufficient_tests
from mex_torch.complexity.decision import bernoulli_bandits, dec, optimistic_dec
from mex_torch.complexity.decoupling import decoupling_coefficient
from mex_torch.complexity.eluder import bellman_eluder_dimension, eluder_dimension
from mex_torch.complexity.gec import gec
from mex_torch.complexity.po_bilinear import link_function, po_bilinear_rank
from mex_torch.complexity.result import Result
from mex_torch.complexity.witness import witness_rank

__all__ = [
    "Result",
    "bellman_completeness",
    "bellman_eluder_dimension",
    "bernoulli_bandits",
    "bilinear_rank",
    "dec",
    "decoupling_coefficient",
    "eluder_dimension",
    "gec",
    "information_gain",
    "link_function",
    "optimistic_dec",
    "po_bilinear_rank",
    "realizability",
    "regular_psr",
    "sufficient_tests",
    "witness_rank",
]
