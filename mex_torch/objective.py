"""The MEX objective, `V_f − η·L(f)` (Liu et al. 2023, arXiv 2305.18258)."""

from typing import NamedTuple

from torch import Tensor


class Terms(NamedTuple):
    """What a hypothesis class says about one batch. Tensors have one entry per member."""

    value: Tensor  # V_f, or a surrogate to ascend in its place
    mean_loss: Tensor  # L(f) / data_size
    data_size: Tensor | int  # the transitions that L sums over
    noise: Tensor | None = None  # []: the square of a typical error of the fit by L alone, for `regularise`
    planner_loss: Tensor | float = 0.0  # of networks that plan in f. They are no part of it


def objective(terms: Terms, eta: Tensor | float) -> Tensor:
    """`V_f − η·L(f)`, divided by `η·data_size`.

    The division leaves the maximiser where it is, keeps gradients the same size as data
    accumulate, and makes η = ∞ plain loss minimisation.
    """
    return terms.value / (eta * terms.data_size) - terms.mean_loss
