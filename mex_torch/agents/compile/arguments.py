"""A compiled function's arguments, which it reads from the same memory at every call."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from mex_torch.data.batch import Units
from mex_torch.data.tensors import map_leaves, to_tensor

_ALIGNMENT = 16  # numbers, so that each argument begins a cache line


def leaves_of(arguments: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, ...]]:
    """The arrays in nested tuples, and what tells their shapes apart. `Units` count as one."""
    leaves: list[Any] = []
    shapes: list[Any] = []
    trees = [arguments]
    for tree in trees:
        for each in tree:
            if each is None:
                shapes.append(None)
            elif not isinstance(each, tuple):
                leaves.append(each)
                shapes.append(each.shape)
            else:
                (leaves if type(each) is Units else trees).append(each)
    return leaves, tuple(shapes)


class Arguments:
    """`tensors` are views of one tensor for each dtype, since every tensor costs time at each call."""

    def __init__(self, examples: tuple[Any, ...], device: torch.device) -> None:
        on_cpu = map_leaves(_single_precision, examples)
        sizes = Counter[torch.dtype]()
        map_leaves(lambda each: sizes.update({each.dtype: _room(each)}), on_cpu)
        self._staged = {dtype: torch.zeros(size, dtype=dtype) for dtype, size in sizes.items()}
        self._packed = {dtype: each.to(device) for dtype, each in self._staged.items()}
        self.tensors, self._device, self._is_on_cpu = (
            _views(on_cpu, self._packed),
            device,
            device.type == "cpu",
        )
        self._arrays = leaves_of(map_leaves(Tensor.numpy, _views(on_cpu, self._staged)))[0]
        self._places = leaves_of(self.tensors)[0]
        self._units: Units | None = None
        self.fill(leaves_of(examples)[0])

    def fill(self, leaves: list[Any]) -> None:
        on_device = []
        for array, place, leaf in zip(self._arrays, self._places, leaves, strict=True):
            if type(leaf) is Units:
                if leaf is not self._units:  # they change only between bursts
                    self._units, parts = leaf, zip(array, leaf, strict=True)
                    for part, value in parts:
                        part[...] = value
            elif type(leaf) is Tensor:
                on_device.append((place, leaf))
            else:
                array[...] = leaf
        if not self._is_on_cpu:
            for dtype, staged in self._staged.items():
                self._packed[dtype].copy_(to_tensor(staged, self._device))
        for place, leaf in on_device:
            place.copy_(leaf)

    def jitter(self, amount: float) -> None:
        """Adds up to `amount` to each float, until the next `fill`."""
        if (floats := self._packed.get(torch.float32)) is not None:
            draws = torch.rand(len(floats), generator=torch.Generator().manual_seed(0))
            floats.add_(draws.to(self._device), alpha=amount)
        self._units = None


def _single_precision(value: Any) -> Tensor:
    tensor = to_tensor(value, torch.device("cpu"))
    return tensor.float() if tensor.is_floating_point() else tensor


def _room(tensor: Tensor) -> int:
    return math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT


def _views(examples: Any, packed: dict[torch.dtype, Tensor]) -> Any:
    free = dict(packed)

    def view(example: Tensor) -> Tensor:
        place, free[example.dtype] = free[example.dtype].tensor_split([_room(example)])
        return place[: example.numel()].view(example.shape)

    return map_leaves(view, examples)
