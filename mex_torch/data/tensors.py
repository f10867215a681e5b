"""Moving what was sampled to the device that learns from it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` is tuples, named or not, of arrays, NumPy scalars, tensors and None."""
    if not isinstance(tree, tuple):
        return None if tree is None else function(tree)
    mapped = (map_leaves(function, each) for each in tree)
    return tree._make(mapped) if hasattr(tree, "_make") else tuple(mapped)


def to_tensors(tree: Any, device: torch.device) -> Any:
    return map_leaves(lambda leaf: to_tensor(leaf, device), tree)


def to_tensor(value: np.ndarray | np.generic | Tensor, device: torch.device) -> Tensor:
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.asarray(value))
    if tensor.device.type == device.type:
        return tensor
    if device.type == "cuda":  # the copy would make the CPU wait, unless it is from pinned memory
        return tensor.pin_memory().to(device, non_blocking=True)
    is_unsupported = device.type == "mps" and tensor.dtype == torch.float64
    return (tensor.float() if is_unsupported else tensor).to(device)
