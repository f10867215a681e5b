"""What the hypothesis classes share in measuring their fit in nats."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from mex_torch.data.experience import Batch

_HELD_OUT_WINDOW = 250
_RADIUS = 0.02


def reward_deviation(horizon: float) -> float:
    """σ of the reward's Gaussian: noise that would add up to one value unit over the horizon.

    It is not fitted. A few equal rewards would drive it to zero, and leave V no room to move the mean.
    """
    return 1 / math.sqrt(horizon)


def confidence_radius(batch: Batch) -> float:
    """β, in nats. It grows as the theory's does, with the class's dimension and the log of the data."""
    return _RADIUS * batch.pairs * math.log(1 + batch.data_size)


def gaussian_loss(squared_standard_error: Tensor, log_deviation: Tensor | float) -> Tensor:
    return 0.5 * squared_standard_error + (log_deviation + 0.5 * math.log(2 * math.pi))


class HeldOutScore(nn.Module):
    """A running mean. Transitions are scored as they arrive, so no data need be kept from training."""

    def __init__(self, every: int = 1) -> None:
        super().__init__()
        self._every = every
        self._count, self._mean = 0, 0.0

    def offer(self, log_likelihood: Callable[[], float]) -> None:
        """Called with each new transition. One in `every` is scored."""
        if self._count % self._every == 0:
            window = min(self._count + self._every, _HELD_OUT_WINDOW) / self._every
            self._mean += (log_likelihood() - self._mean) / window
        self._count += 1

    def measurements(self) -> dict[str, float]:
        return {"model/held_out_log_likelihood": self._mean} if self._count else {}

    def get_extra_state(self) -> tuple[int, float]:
        return self._count, self._mean

    def set_extra_state(self, state: tuple[int, float]) -> None:
        self._count, self._mean = state
