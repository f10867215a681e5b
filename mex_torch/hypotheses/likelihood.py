"""What the hypothesis classes share in measuring their fit in nats."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mex_torch.errors import MexError
from mex_torch.settings import Settings
from mex_torch.settings.constants import RuleConfig

_HELD_OUT_WINDOW = 250


def require_likelihood(settings: Settings) -> None:
    """A model refuses the settings that need a Q-network."""
    if settings.bellman_loss == "average":
        raise MexError("A model's loss is its likelihood. Use --agent mex-mf, or drop --bellman-loss.")
    if settings.value_term == "authors":
        raise MexError("The authors' value term is for Q-networks. Use --agent mex-mf, or drop --value-term.")


def reward_deviation(horizon: Any) -> Any:
    """σ of the reward's Gaussian: noise that would add up to one value unit over the horizon.

    It is not fitted. A few equal rewards would drive it to zero, and leave V no room to move the mean.
    """
    return horizon**-0.5


def confidence_radius(pairs: Any, data_size: Tensor, config: RuleConfig) -> Tensor:
    """β, in nats. It grows as the theory's does, with the class's dimension and the log of the data."""
    return config.ucb_radius * pairs * (1 + data_size).log()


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
