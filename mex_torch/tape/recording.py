"""Recording the kernels that a function launches, those of its backward pass included."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Ask = Callable[[], tuple[Any, ...]]
_R = TypeVar("_R")

# What they give depends on more than their arguments' shapes and values, or goes back to Python.
_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def written(self) -> list[Tensor]:
        """The arguments that it changes in place."""
        named = dict(zip((each.name for each in self.op._schema.arguments), self.args, strict=False))
        names = [each.name for each in self.op._schema.arguments if each.is_write]
        return list(tensors_in([(named | self.kwargs).get(name) for name in names]))


class Tape(Generic[_R]):
    """It keeps every tensor that the function made. A replay writes over them, and so over `result`."""

    result: _R

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.inputs: list[tuple[Ask, tuple[Tensor | None, ...]]] = []
        self._places: list[tuple[Ask, list[Any]]] = []

    def leaves(self) -> list[Tensor]:
        """The tensors that it reads and did not make: weights, optimiser state and inputs."""
        leaves, made = dict[int, Tensor](), set[int]()
        for call in self.calls:
            leaves |= {
                id(each): each for each in tensors_in([call.args, call.kwargs]) if id(each) not in made
            }
            made.update(map(id, tensors_in(call.result)))
        unread = tensors_in([[tensors for _, tensors in self.inputs], self.result])
        return list((leaves | {id(each): each for each in unread if id(each) not in made}).values())

    def locate_inputs(self) -> None:
        """Needed again whenever their memory has moved. NumPy copies small arrays faster than torch."""
        self._places = [
            (ask, [each.numpy() if each is not None and each.is_cpu else each for each in tensors])
            for ask, tensors in self.inputs
        ]

    def refresh(self) -> None:
        """Ask again for all that was `fresh`."""
        for ask, places in self._places:
            for place, value in zip(places, ask(), strict=True):
                if type(place) is np.ndarray:
                    place[...] = value
                elif place is not None:
                    place.copy_(_staged(np.asarray(value), place.device), non_blocking=True)

    def interpret(self, leaves: list[Tensor], apply: Callable[[Call], Any]) -> list[Tensor]:
        """The tensors of `result`, with `leaves` for its own, and `apply` in place of each call."""
        known = dict(zip(map(id, self.leaves()), leaves, strict=True))
        for call in self.calls:
            args, kwargs = map_tensors(lambda each: known[id(each)], [call.args, call.kwargs])
            result = apply(call._replace(args=args, kwargs=kwargs))
            known.update(zip(map(id, tensors_in(call.result)), tensors_in(result), strict=False))
        return [known[id(each)] for each in tensors_in(self.result)]


class _Recorder(TorchDispatchMode):
    def __init__(self, tape: Tape[Any]) -> None:
        super().__init__()
        self.tape, self.is_paused = tape, False
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would spend two seconds importing its compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {}, None)
        if self.is_paused:
            return func(*args, **call.kwargs)
        if _UNREPEATABLE.intersection(func.tags):
            raise RuntimeError(f"{func} cannot be replayed. Move it into `fresh`.")
        self.overwritten += [(each, each.clone()) for each in call.written]
        result = func(*args, **call.kwargs)
        self.tape.calls.append(call._replace(result=result))
        return result


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def record(function: Callable[[], _R]) -> Tape[_R]:
    """Its writes to tensors are undone, so the tape is ready for its first replay, with no `refresh`."""
    tape = Tape[_R]()
    recorder = _Recorder(tape)
    token = _recorder.set(recorder)
    try:
        with recorder:
            tape.result = function()
    finally:
        _recorder.reset(token)
    for tensor, before in reversed(recorder.overwritten):
        tensor.data.copy_(before)
    tape.locate_inputs()
    return tape


def fresh(ask: Ask, device: torch.device) -> tuple[Any, ...]:
    """What `ask` gives, with its arrays as tensors. It is the only Python that a replay runs again.

    It may give arrays, numbers and None, and may not read what the function has computed. On a tape its
    numbers become tensors too, of float64, so that arithmetic with them rounds as Python's does.
    """
    recorder = _recorder.get()
    if recorder is None:
        return tuple(to_device(each, device) if isinstance(each, np.ndarray) else each for each in ask())
    recorder.is_paused = True
    number = np.float32 if device.type == "mps" else np.float64  # Apple's GPUs have no float64
    tensors = tuple(
        None
        if each is None
        else torch.tensor(each if isinstance(each, np.ndarray) else number(each), device=device)
        for each in ask()
    )
    recorder.is_paused = False
    recorder.tape.inputs.append((ask, tensors))
    return tensors


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return (
        torch.from_numpy(array)
        if device.type == "cpu"
        else _staged(array, device).to(device, non_blocking=True)
    )


def _staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy to a GPU makes the CPU wait, unless it is from pinned memory."""
    tensor = torch.from_numpy(array)
    if device.type == "mps" and tensor.dtype == torch.float64:
        return tensor.float()
    return tensor.pin_memory() if device.type == "cuda" else tensor.clone()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_tensors(function, each) for each in value]
    return function(value) if isinstance(value, Tensor) else value
