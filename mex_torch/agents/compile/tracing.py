"""A function of tensors as straight-line Python: the operators that it runs, its backward pass included.

`torch.export` would take seconds, at every start. This takes milliseconds, so it can name a cached build.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from mex_torch import process

IMPORTS = "import torch\nfrom math import inf, nan\nfrom torch import device\n"  # for the `repr` of arguments

# What they give depends on more than their arguments, or goes back to Python.
_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded: "draws random numbers",
    torch.Tag.data_dependent_output: "reads a tensor's value into Python",
    torch.Tag.dynamic_output_shape: "makes a tensor whose shape depends on the data",
}


class Untraceable(Exception):
    """Running the same operators again would not repeat the function."""


class _Name(str):
    __repr__ = str.__str__


class Trace(TorchDispatchMode):
    """Notes each operator that runs in `recording`. What they read and did not make is `memory`."""

    def __init__(self) -> None:
        super().__init__()
        self.memory: list[Tensor] = []  # a flat tensor for each storage: the weights, arguments and results
        self._lines: list[str] = []
        self._names: dict[tuple[Any, ...], _Name] = {}
        self._places: dict[int, int] = {}  # in `memory`, by address
        self._made: dict[int, torch.UntypedStorage] = {}  # kept, so that no address is used twice
        self._before: list[Tensor] = []
        self._factors = [1.0]  # not in the source, so that runs at other learning rates share a build
        self._has_gaps = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would spend two seconds importing its own compiler."""
        return False

    @property
    def source(self) -> str:
        """It defines `forward(None, *arguments)`."""
        if self._has_gaps:
            raise Untraceable("it makes a tensor outside torch's operators")
        names = ", ".join(f"m{place}" for place in range(len(self.memory)))
        return "\n    ".join([f"{IMPORTS}def forward(self, {names}, factors):", *self._lines])

    @property
    def arguments(self) -> list[Tensor]:
        return [*self.memory, torch.tensor(self._factors)]

    @contextmanager
    def recording(self) -> Iterator[None]:
        with process.LOCK, self:  # a dispatch mode sets flags for the whole process, and puts them back
            yield

    def undo(self) -> None:
        """Puts `memory` back as it was found."""
        for tensor, before in zip(self.memory, self._before, strict=True):
            tensor.copy_(before)

    def made(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reason := _why_unrepeatable(func, args):
            raise Untraceable(f"it {reason}, in {func}")
        positional, keywords = cast(Any, map_aggregate((args, kwargs or {}), self._name))
        if func is torch.ops.aten.mul.Tensor and type(args[1]) is float and args[0].dtype != torch.float64:
            positional = positional[0], _Name(f"factors[{len(self._factors)}]")
            self._factors.append(args[1])
        result = func(*args, **kwargs or {})
        name, is_one = f"t{len(self._lines)}", not isinstance(result, tuple | list)
        named = {name: result} if is_one else {f"{name}[{index}]": each for index, each in enumerate(result)}
        tensors = {_Name(key): each for key, each in named.items() if isinstance(each, Tensor)}
        # A plain slice of the memory is named as one, however it was reached.
        if func.is_view and all(map(self._is_plain_slice, tensors.values())):
            return result
        self._lines.append(f"{name} = torch.ops.{func}(*{positional}, **{keywords})")
        for key, each in tensors.items():
            self._names.setdefault(_view(each), key)
            if _address(each) not in self._places:
                self._made[_address(each)] = each.untyped_storage()
        return result

    def _is_plain_slice(self, tensor: Tensor) -> bool:
        """Even the stride of an axis of size 1 counts, since a convolution lays out its result by that."""
        strides = tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim))
        return _address(tensor) in self._places and tensor.stride() == strides

    def _name(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not value.numel():
            return _Name(f"torch.empty({[*value.shape]}, dtype={value.dtype})")
        if _view(value) not in self._names:
            self._names[_view(value)] = _Name(self._in_memory(value))
        return self._names[_view(value)]

    def _in_memory(self, tensor: Tensor) -> str:
        if self.made(tensor):
            self._has_gaps = True  # as in cuDNN's LSTM, for which no source is needed
            return "None"
        if (place := self._places.setdefault(_address(tensor), len(self.memory))) == len(self.memory):
            self.memory.append(tensor.new_empty(0).set_(tensor.untyped_storage()))
            self._before.append(self.memory[-1].clone())
        start, shape = tensor.storage_offset(), [*tensor.shape]
        if not tensor.is_contiguous():
            return f"m{place}.as_strided({shape}, {tensor.stride()}, {start})"
        part = "" if tensor.numel() == len(self.memory[place]) else f"[{start}:{start + tensor.numel()}]"
        return f"m{place}{part}" + (f".view({shape})" if len(shape) != 1 else "")


def _why_unrepeatable(operator: Any, arguments: tuple[Any, ...]) -> str | None:
    """torch's tags tell what an operator may do. Indexing does so only by a mask, and an LSTM for dropout."""
    if operator is torch.ops.aten.index.Tensor and all(
        each is None or each.dtype == torch.long for each in arguments[1]
    ):
        return None
    reasons = (_UNREPEATABLE[tag] for tag in operator.tags if tag in _UNREPEATABLE)
    return None if "cudnn_rnn" in str(operator) else next(reasons, None)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _view(tensor: Tensor) -> tuple[Any, ...]:
    """Autograd hands back what it has saved as new objects, so a tensor is known by what it shows."""
    return _address(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
