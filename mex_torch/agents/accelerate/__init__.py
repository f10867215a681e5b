"""Running a function of tensors faster than torch's eager mode. Nothing outside this package knows how.

Its kernels are recorded once for each shape of its arguments. Later calls copy their arguments in, and run
those kernels over the same memory: one by one, compiled to C, or as a CUDA graph. docs/speed.md says more.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from mex_torch.agents.accelerate.compiling import CompilerError, compiled, has_compiler
from mex_torch.agents.accelerate.recording import record, undone
from mex_torch.agents.accelerate.replaying import Kernel, bind, cuda_graph, in_turn
from mex_torch.data.tensors import map_leaves, to_tensor, to_tensors

_MOST_SHAPES = 8  # that are kept. Each holds all of its function's intermediate tensors


def can_compile(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and has_compiler())


class _Replay(NamedTuple):
    """A function for one shape of its arguments."""

    run: Kernel
    places: list[tuple[int, Any]]  # for each argument that is given: an array on the CPU, or else a tensor
    result: Any
    array: np.ndarray | None  # the result, if that is one tensor on the CPU


class Accelerated:
    """`function`, taking tuples of arrays where it takes tensors. A result is good until the next call.

    If `is_pure`, all that it reads or changes must be in tensors: its arguments, or state that is changed in
    place. Keyword arguments are passed as they are, and must not affect the result of a pure function.
    If it cannot be recorded, it runs as it is written.
    """

    def __init__(
        self, function: Callable[..., Any], device: torch.device, is_pure: bool, compiles: bool
    ) -> None:
        self._function, self._device, self._compiles = function, device, compiles
        self._is_on_cpu = device.type == "cpu"
        self._replays: dict[tuple[Any, ...], _Replay] | None = {} if is_pure else None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        replay = self._run(arguments, keywords)
        return replay.result if replay else self._function(*to_tensors(arguments, self._device), **keywords)

    def as_array(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        """For a function that returns one tensor: a copy of that."""
        replay = self._run(arguments, keywords)
        if replay and replay.array is not None:
            return replay.array.copy()
        return (replay.result if replay else self(*arguments, **keywords)).numpy(force=True).copy()

    def _run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Replay | None:
        """None if it has not run, since it cannot be replayed."""
        if self._replays is None:
            return None
        values, shapes = _flatten(arguments)
        if (replay := self._replays.get(shapes)) is None:
            if len(self._replays) == _MOST_SHAPES:
                del self._replays[next(iter(self._replays))]
            try:
                replay = self._replays[shapes] = self._record(arguments, keywords)
            except Warning:
                raise
            # An error of the function's own is raised again by the plain call.
            except Exception:
                self._replays = None
                return None
        if self._is_on_cpu:
            for index, place in replay.places:
                place[...] = values[index]
        else:
            for index, place in replay.places:
                place.copy_(to_tensor(values[index], self._device))
        replay.run()
        return replay

    def _record(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Replay:
        inputs = map_leaves(
            lambda value: to_tensor(value, self._device).clone(memory_format=torch.contiguous_format),
            arguments,
        )
        recording = record(partial(self._function, *inputs, **keywords))
        with undone(recording):
            kernels = list(map(bind, recording.calls))
        run = in_turn(kernels)
        with undone(recording):
            run()
            if not all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in recording.changed):
                raise RuntimeError("the replayed kernels gave another result")
        if self._compiles:
            try:
                if self._device.type not in ("cpu", "cuda"):
                    raise CompilerError(f"C cannot read the memory of the device {self._device}")
                with undone(recording):
                    run = (
                        cuda_graph(run, self._device)
                        if self._device.type == "cuda"
                        else compiled(recording.calls, kernels, recording.result)
                    )
            except (CompilerError, RuntimeError) as error:
                reason = str(error).strip().splitlines()[0]
                warnings.warn(f"Compiling failed, so the run goes on without it: {reason}", stacklevel=1)
        places = [
            (at, each.numpy() if each.is_cpu else each)
            for at, each in enumerate(_flatten(inputs)[0])
            if each is not None
        ]
        result = recording.result
        return _Replay(run, places, result, result.numpy() if getattr(result, "is_cpu", False) else None)


def _flatten(arguments: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, ...]]:
    """The leaves and their shapes. torch's own would take as long as an update."""
    leaves, trees = [], [arguments]
    for tree in trees:
        for each in tree:
            if each is not None and isinstance(each, tuple):
                trees.append(each)
            else:
                leaves.append(each)
    return leaves, tuple([each if each is None else each.shape for each in leaves])
