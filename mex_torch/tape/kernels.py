"""Replaying a tape kernel by kernel. With no autograd, views or allocation, it gives the same bits sooner."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mex_torch.tape.numpy_kernels import numpy_kernel
from mex_torch.tape.recording import Call, Tape, map_tensors, tensors_in

Replay = Callable[[], object]

_READ_ONLY_A_SHAPE = {torch.ops.aten.ones_like, torch.ops.aten.zeros_like, torch.ops.aten.new_zeros}


def by_kernels(tape: Tape[Any]) -> Replay:
    calls = _needed(tape)
    read = _memory([[call.args, call.kwargs] for call in calls]) | _memory(tape.result)
    # Detached, so that no kernel looks for gradients.
    kernels = [_bind(Call(call.op, *map_tensors(Tensor.detach, list(call[1:]))), read) for call in calls]

    def replay() -> None:
        with torch.inference_mode(), np.errstate(all="ignore"):
            for kernel in kernels:
                kernel()

    return replay


def _memory(value: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors_in(value)}


def _needed(tape: Tape[Any]) -> list[Call]:
    """A view still shows its base, a constant keeps its value, and some results are never read."""
    changing = _memory(tape.leaves()) | _memory([call.written for call in tape.calls])
    calls = []
    for call in tape.calls:
        reads = () if call.op.overloadpacket in _READ_ONLY_A_SHAPE else [call.args, call.kwargs]
        given, made = _memory(reads), _memory(call.result)
        if call.written or (not made <= given and (given | made) & changing):
            calls.append(call)
            changing |= made
    wanted, needed = _memory(tape.result), []
    for call in reversed(calls):
        if call.written or _memory(call.result) & wanted:
            needed.append(call)
            wanted |= _memory([call.args, call.kwargs])
    return needed[::-1]


def _bind(call: Call, read: set[int]) -> Replay:
    if kernel := numpy_kernel(call):
        return kernel
    # `torch.add` costs half of what `torch.ops.aten.add` does.
    function = getattr(torch, call.op.overloadpacket.__name__, call.op)
    if call.written:
        return partial(function, *call.args, **call.kwargs)
    compute = partial(call.op, *call.args, **call.kwargs)
    if isinstance(call.result, Tensor):
        for kernel in _writing_in_place(call, function):
            if _fills(kernel, call.result, compute()):
                return kernel
        return lambda: call.result.copy_(compute())
    wanted = [(index, each) for index, each in enumerate(call.result) if _memory(each) & read]
    with suppress(TypeError):
        function(*call.args, **call.kwargs)
        compute = partial(function, *call.args, **call.kwargs)

    def copy_results() -> None:
        results = compute()
        for index, place in wanted:
            place.copy_(results[index])

    return copy_results


def _writing_in_place(call: Call, function: Any) -> Iterator[Replay]:
    """Candidates, the fastest first."""
    name, out = call.op.overloadpacket.__name__, call.result
    if name == "relu":
        yield partial(torch.clamp_min, *call.args, 0, out=out)
    yield partial(function, *call.args, **call.kwargs, out=out)
    if overload := getattr(call.op.overloadpacket, "grad_input", None):
        yield partial(overload, *call.args, **call.kwargs, grad_input=out)


def _fills(kernel: Replay, out: Tensor, expected: Tensor) -> bool:
    """Torch has no table of the ops that take `out`, so each is tried."""
    with suppress(TypeError, RuntimeError, UserWarning), warnings.catch_warnings(action="error"):
        kernel()
        return torch.equal(out, expected)
    return False
