"""The exploration policies π_exp(f, h) of Zhong et al. (arXiv 2211.01962). Steps count from 0."""

from mex_torch.settings.fields import Exploration


def is_uniform(exploration: Exploration, h: int, step: int) -> bool:
    """Whether π_exp(f, h) acts uniformly at `step`. Elsewhere it follows π_f."""
    return exploration != "q-type" and (step == h if exploration == "v-type" else step >= h)
