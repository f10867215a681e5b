"""Defaults that follow the spaces. docs/objective.md gives the reasons."""

from typing import Any

from mex_torch.envs.actions import ContinuousActions
from mex_torch.hypotheses.base import Spaces

# Convolutions are expensive, and their errors on a new image would swamp a narrow gap between actions.
# They also take long to settle, and longer returns carry a reward past images that look alike.
_IMAGES = {
    "batch_size": 32,
    "search_update_rate": 1.0,
    "gap_widening": 0.9,
    "annealing_steps": 100_000,
    "return_steps": 6,
}

# With more features, the networks have more to fit, and take longer to settle. The data also leave more
# room for overestimates, which longer returns hold down.
_MANY_FEATURES = 8
_SLOW_TO_SETTLE = {"full_rate_steps": 100_000, "annealing_steps": 30_000, "trace_gap": 0.05}

# With several continuous actions too, a critic's highest values matter most, and a uniform action is a fall.
_BODY = {
    "hidden": (128, 128),
    "knee_share": 1.0,
    "candidate_actions": 0,
    "warm_up_steps": 1_000,
    "full_rate_steps": 50_000,
    # Where nothing falls, noise is cheap, and no fall has to be traced back to its cause.
    "endless_noise_gain": 2.0,
    "endless_trace_share": 0.5,
}

# A critic of so many features stays inaccurate for long, and a quick actor or target would follow its errors.
_VERY_MANY_FEATURES = 64
_LARGE_BODY = {
    "actor_rate": 0.3,
    "target_rate": 0.006,
    "trace_distance": 0.3,
    "action_noise": 0.1,
    "full_rate_steps": 20_000,
}


def by_spaces(spaces: Spaces) -> dict[str, Any]:
    features = spaces.observations.features
    defaults: dict[str, Any] = dict(_IMAGES) if spaces.observations.images else {}
    if features >= _MANY_FEATURES:
        defaults |= _SLOW_TO_SETTLE
        if isinstance(spaces.actions, ContinuousActions) and spaces.actions.size > 1:
            defaults |= _BODY | (_LARGE_BODY if features >= _VERY_MANY_FEATURES else {})
    return defaults
