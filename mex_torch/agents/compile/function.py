"""A function of tensors that runs compiled on a CPU, or as a graph on CUDA. docs/speed.md says more."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mex_torch.agents.compile.arguments import Arguments, leaves_of
from mex_torch.agents.compile.runtime import compiled
from mex_torch.agents.compile.tracing import Trace
from mex_torch.data.tensors import map_leaves, to_tensors

_CHECKED_CALLS = 4  # a network whose last layer starts at zero has no other gradient until the second
_JITTER = 0.01
_TOLERANCE, _ROUNDING = 0.03, 1e-6  # as shares of what a call changes in a tensor, and of that tensor


class _Build(NamedTuple):
    """A function for one shape of its arguments."""

    arguments: Arguments
    run: Callable[[], object]
    result: Any
    array: np.ndarray | None  # the result, if that is one tensor on the CPU


class Compiled:
    """`function`, taking tuples of arrays where it takes tensors. A result is good until the next call.

    Once `is_on`, all that it reads or changes must be in tensors: its arguments, or state that it changes in
    place. Keyword arguments are passed as they are, and must always have the same effect.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function, self._device, self.is_on = function, device, False
        self._builds: dict[tuple[Any, ...], _Build] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        build = self.is_on and self._run(arguments, keywords)
        return build.result if build else self._function(*to_tensors(arguments, self._device), **keywords)

    def as_array(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        """For a function that returns one tensor: a copy of that."""
        if not (build := self.is_on and self._run(arguments, keywords)):
            return self(*arguments, **keywords).numpy(force=True).copy()
        return build.result.numpy(force=True) if build.array is None else build.array.copy()

    def _run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Build | None:
        leaves, shapes = leaves_of(arguments)
        if (build := self._builds.get(shapes)) is None:
            try:
                build = self._builds[shapes] = self._build(Arguments(arguments, self._device), keywords)
            # An error of the function's own is raised again by the plain call.
            except Exception as error:
                self.is_on, reason = False, (str(error).strip() or repr(error)).splitlines()[0]
                warnings.warn(f"Compiling failed, so the run goes on without it: {reason}", stacklevel=1)
                return None
        build.arguments.fill(leaves)
        build.run()
        return build

    def _build(self, arguments: Arguments, keywords: dict[str, Any]) -> _Build:
        """It leaves every tensor as it was."""
        plain, trace = partial(self._function, *arguments.tensors, **keywords), Trace()
        try:
            with trace.recording():
                found = plain()
            places: list[Tensor] = []
            result = map_leaves(partial(_place_for, trace, places), found)
            with trace.recording():
                _copy(result, found)
            del found  # CUDA cannot capture gradients while an earlier graph of them lives
            trace.undo()

            def eager() -> None:
                _copy(result, plain())

            if self._device.type not in ("cpu", "cuda"):
                raise RuntimeError(f"there is no compiler for the device {self._device}")
            run = _cuda_graph(eager, self._device) if self._device.type == "cuda" else compiled(trace)
            # If all rewards are alike the gradient is only rounding, which Adam would make a full step of.
            arguments.jitter(_JITTER)
            _check(run, eager, trace.memory, places)
        finally:
            trace.undo()
        return _Build(arguments, run, result, result.numpy() if getattr(result, "is_cpu", False) else None)


def _place_for(trace: Trace, places: list[Tensor], result: Any) -> Any:
    """A tensor that each call makes anew gets a lasting place, which is added to `places`."""
    if not (isinstance(result, Tensor) and trace.made(result)):
        return result
    places.append(torch.zeros(result.shape, dtype=result.dtype, device=result.device))
    return places[-1]


def _copy(places: Any, results: Any) -> None:
    if isinstance(places, tuple):
        for pair in zip(places, results, strict=True):
            _copy(*pair)
    elif isinstance(places, Tensor) and places.data_ptr() != results.data_ptr():
        places.copy_(results.detach())


def _cuda_graph(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        # Libraries set up their workspaces at the first call on a stream, which a capture forbids.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            function()
    return graph.replay


def _check(
    run: Callable[[], object], eager: Callable[[], None], memory: list[Tensor], places: list[Tensor]
) -> None:
    """One call may disagree, since rounding can put a value on the other side of a clamp or an argmax."""
    disagreements = 0
    for _ in range(_CHECKED_CALLS):
        for place in places:
            place.zero_()  # or a repeated result would be no change, and so be allowed almost no error
        disagreements += not _agree(run, eager, memory)
    if disagreements > 1:
        raise RuntimeError("the compiled code gave another result than torch")


def _agree(run: Callable[[], object], eager: Callable[[], None], memory: list[Tensor]) -> bool:
    """Whether, from the same state, both make nearly the same change to each tensor."""
    before = [each.clone() for each in memory]
    run()
    after = [each.clone() for each in memory]
    for tensor, value in zip(memory, before, strict=True):
        tensor.copy_(value)
    eager()
    for tensors in zip(before, after, memory, strict=True):
        old, found, expected = (each.float().nan_to_num(0, 0, 0) for each in tensors)
        allowed = _TOLERANCE * (expected - old).abs().sum() + _ROUNDING * expected.abs().sum()
        if (found - expected).abs().sum() > allowed:
            return False
    return True
