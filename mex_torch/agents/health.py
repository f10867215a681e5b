"""Noticing that learning has diverged, before a ruined agent is saved or acts."""

import math
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from mex_torch.errors import Diverged
from mex_torch.objective import Terms

# Values and weights are of order 1, so none that is healthy comes near these.
_DIVERGED_LOSS, _DIVERGED_WEIGHT = 1e8, 1e4


def is_healthy(terms: Terms | None, weights: Iterable[Tensor], data_size: int) -> bool:
    # One outlier's error may be as large as the data are many.
    limit = max(_DIVERGED_LOSS, (100 * data_size) ** 2)
    loss_is_sane = terms is None or bool(terms.mean_loss.abs().max() < limit)
    return loss_is_sane and all(each.detach().abs().max() < _DIVERGED_WEIGHT for each in weights)


def came_from_nan(action: np.ndarray, forbidden: np.ndarray | None) -> bool:
    if action.ndim:
        return not math.isfinite(sum(action.tolist()))
    # Only NaN can win an argmax for a forbidden action.
    return forbidden is not None and bool(forbidden[action])


def diverged(step: int) -> Diverged:
    return Diverged(
        f"The loss diverged by step {step}. The last checkpoint is from before that. "
        "Start again with a lower --learning-rate, or a higher --eta."
    )
