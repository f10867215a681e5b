"""From the command line: `--wrappers 'mex_torch.envs.wrappers:HideFeatures([1, 3])'`."""

from mex_torch.envs.wrappers.control import ActionCost, AddIrrelevantFeatures, RepeatAction
from mex_torch.envs.wrappers.observability import (
    AddNoise,
    Flicker,
    HideFeatures,
    ShowBelief,
    ShowHistory,
    ShowPredictiveState,
)

__all__ = [
    "ActionCost",
    "AddIrrelevantFeatures",
    "AddNoise",
    "Flicker",
    "HideFeatures",
    "RepeatAction",
    "ShowBelief",
    "ShowHistory",
    "ShowPredictiveState",
]
