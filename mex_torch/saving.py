"""State that saves itself: a class names the attributes that a checkpoint holds."""

import copy
from dataclasses import asdict, is_dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from mex_torch.storage import State


class Saved:
    """Each attribute in `saved` is stored under its name, less any leading underscore.

    It may be plain data, an array, a tensor, a dataclass, anything with a `state_dict`, or a tuple of those.
    """

    saved: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> State:
        return {name.lstrip("_"): _stored(getattr(self, name)) for name in self.saved}

    def load_state_dict(self, state: State) -> None:
        for name in self.saved:
            setattr(self, name, _loaded(getattr(self, name), state[name.lstrip("_")]))


def _stored(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, tuple):
        return [*map(_stored, value)]
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _loaded(own: Any, stored: Any) -> Any:
    """Parts and tensors are changed in place, since others hold them. Nothing keeps the file's memory."""
    if hasattr(own, "load_state_dict"):
        own.load_state_dict(stored)
        return own
    if isinstance(own, tuple):
        return tuple(_loaded(*pair) for pair in zip(own, stored, strict=True))
    if is_dataclass(own) and not isinstance(own, type):
        return type(own)(**copy.deepcopy(stored))
    if isinstance(own, torch.Tensor):
        return own.copy_(stored)
    return stored.numpy().copy() if isinstance(own, np.ndarray) else copy.deepcopy(stored)
