"""Action values for observations that are told apart exactly."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import torch

from mex_torch.storage import State, bytes_as_tensor

KEY_BYTES = 12


def key_of(features: np.ndarray) -> bytes:
    """A short name for one observation's features, which may be thousands of numbers."""
    # Adding zero turns −0.0 into 0.0.
    return blake2b((features + 0).data, digest_size=KEY_BYTES).digest()


def keys_as_tensor(keys: Sequence[bytes]) -> torch.Tensor:
    return bytes_as_tensor(b"".join(keys)).view(-1, KEY_BYTES)


def keys_from_tensor(keys: torch.Tensor) -> list[bytes]:
    return [key.tobytes() for key in keys.numpy()]


class ActionTable:
    """`values` has a row for each key, and then one for any other observation."""

    def __init__(self, keys: Sequence[bytes], values: np.ndarray) -> None:
        self._row_of = {key: row for row, key in enumerate(keys)}
        self._values = values

    def look_up(self, records: np.ndarray) -> np.ndarray:
        """[batch] records → [batch, actions]."""
        return self._values[[self._row_of.get(key_of(features), -1) for features in records["features"]]]

    def state_dict(self) -> State:
        return {"keys": keys_as_tensor(list(self._row_of)), "values": torch.tensor(self._values)}

    @staticmethod
    def from_state_dict(state: State) -> "ActionTable":
        return ActionTable(keys_from_tensor(state["keys"]), state["values"].numpy().copy())
