"""The policy that a table saves."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.keys import key_of, keys_as_tensor, keys_from_tensor
from mex_torch.hypotheses.saved import SavedNetwork
from mex_torch.storage import State


class ActionTable(SavedNetwork, kind="table"):
    """Action values, with a row for each key and then one for any other observation."""

    def __init__(self, keys: Sequence[bytes], values: np.ndarray) -> None:
        self._row_of = {key: row for row, key in enumerate(keys)}
        self._values = torch.tensor(values)

    def step(
        self, records: np.ndarray, features: Tensor, previous: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._values[[self._row_of.get(key_of(each), -1) for each in records["features"]]], memory

    def state_dict(self) -> State:
        return {"keys": keys_as_tensor(list(self._row_of)), "values": self._values}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        return cls(keys_from_tensor(state["keys"]), state["values"].numpy())
