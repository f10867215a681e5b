"""The pull towards an earlier policy: the one in a log, or the one that a run started from.

Values fitted to narrow data are arbitrary for the actions that those lack, and a greedy policy seeks out such
errors. The pull's force is bounded, so it yields where the data show a clear gain.
Pessimism, which is V with its sign reversed, would not do: a ball of states and a bin of actions are too
coarse to tell a logged action from its neighbours.
"""

from torch import Tensor

_LEAST_NOISE = 0.05  # in radii of the actions' range
_LEAST_SLOPE = 0.02  # the critics are flat if an expert's rewards never vary
_TINY = 1e-12  # a batch may have no row that counts


def choices_loss(outputs: Tensor, action: Tensor, rows: Tensor, margin: float) -> Tensor:
    """The cross-entropy of a softmax at the temperature `margin`, as in CQL (Kumar et al. 2020)."""
    surprises = -(outputs / margin).log_softmax(dim=1).gather(1, action[:, None])[:, 0]
    return margin**2 * (rows * surprises).mean()


def distance_loss(squares: Tensor, slopes: Tensor, rows: Tensor) -> Tensor:
    """The root mean square distance, times that of the critics' slope, so that no scale of values matters.

    At a weight w > 1, the actor settles `1/√(w² − 1)` of the earlier policy's own noise uphill from its mean.
    Where that policy had no noise, the data say nothing of the slope, and the actor stays.
    """
    slope = (rows * slopes.square().sum(dim=1)).mean().sqrt() + _LEAST_SLOPE
    return slope * ((rows * (slopes.shape[1] * (squares + _LEAST_NOISE**2))).mean() + _TINY).sqrt()
