"""The class of mex-mf, which is also the planner of mex-mb and the head of mex-rnn."""

import torch

from mex_torch.envs.actions import DiscreteActions
from mex_torch.hypotheses.base import Spaces
from mex_torch.hypotheses.continuous_q import ContinuousQ
from mex_torch.hypotheses.discrete_q import DiscreteQ
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.settings import Settings


def q_function(spaces: Spaces, settings: Settings, generator: torch.Generator) -> QFunction:
    kind = DiscreteQ if isinstance(spaces.actions, DiscreteActions) else ContinuousQ
    return kind(spaces.features, spaces.actions.size, settings, generator)
