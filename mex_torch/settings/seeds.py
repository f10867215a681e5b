"""Independent seeds from the one that the user gives."""

from typing import NamedTuple

import numpy as np


class Seeds(NamedTuple):
    """One for each source of randomness."""

    agent: int
    env: int
    evaluation: int
    construction: int  # of envs


def split_seed(seed: int) -> Seeds:
    # Plain ints: Gymnasium's reset rejects NumPy's.
    return Seeds(*np.random.SeedSequence(seed).generate_state(len(Seeds._fields)).tolist())
