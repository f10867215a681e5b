"""The exploration policies π_exp(f, h) of Zhong et al. (arXiv 2211.01962). Steps count from 0."""

from collections.abc import Sequence

from mex_torch.settings.fields import Exploration


def is_uniform(exploration: Exploration, h: int, step: int) -> bool:
    """Whether π_exp(f, h) acts uniformly at `step`. Elsewhere it follows π_f."""
    return exploration != "q-type" and (step == h if exploration == "v-type" else step >= h)


CoreActions = list[list[tuple[int, ...]]]  # for each step, the action sequences of its core tests
UNIFORM = -1


def overrides(
    exploration: Exploration, h: int, horizon: int, core: CoreActions | None
) -> Sequence[dict[int, int]]:
    """π_exp(f, h) draws one of these uniformly. Each has, by step, the actions that replace π_f's.

    With `core`, it acts uniformly just before step h, and then plays one of that step's sequences.
    """
    if core is None:
        return [{step: UNIFORM for step in range(horizon) if is_uniform(exploration, h, step)}]
    return [{h - 1: UNIFORM} | dict(enumerate(sequence, h)) for sequence in core[h]]
