"""The kernels that a function of tensors runs, those of its backward pass included."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mex_torch import process

aten = torch.ops.aten

# What they give depends on more than their arguments' shapes and values, or goes back to Python.
_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}
_READ_ONLY_A_SHAPE = {aten.ones_like, aten.full_like, aten.zeros_like, aten.new_zeros}


class Call(NamedTuple):
    """One kernel, with the tensors that it read and wrote."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    written: list[Tensor]  # the arguments that it changes in place


class Recording(NamedTuple):
    """Running `calls` again over the same memory repeats the function."""

    calls: list[Call]
    result: Any
    changed: list[tuple[Tensor, Tensor]]  # each tensor that it changes or returns, and what that became


def record(function: Callable[[], Any]) -> Recording:
    """Whatever `function` changes in place is put back. It raises if the kernels would not repeat it."""
    recorder = _Recorder()
    try:
        with process.LOCK, recorder:  # a dispatch mode sets flags for the whole process, and puts them back
            result = function()
        result = tree_map_only(Tensor, Tensor.detach, result)
        tensors = tensors_in([[call.written for call in recorder.calls], result])
        changed = [(each, each.detach().clone()) for each in tensors]
    finally:
        for tensor, before in reversed(recorder.overwritten):
            tensor.data.copy_(before)
    return Recording(_needed(recorder.calls, result), result, changed)


@contextmanager
def undone(recording: Recording) -> Iterator[None]:
    """For trying its kernels out."""
    before = [each.detach().clone() for each, _ in recording.changed]
    try:
        yield
    finally:
        for (tensor, _), value in zip(recording.changed, before, strict=True):
            tensor.data.copy_(value)


def tensors_in(tree: Any) -> Iterator[Tensor]:
    return (each for each in tree_leaves(tree) if isinstance(each, Tensor))


def memory_of(tree: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors_in(tree)}


class _Recorder(TorchDispatchMode):
    """Notes each kernel that runs, and what it overwrites."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would spend two seconds importing its compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _UNREPEATABLE.intersection(func.tags):
            raise RuntimeError(f"{func} cannot be replayed")
        kwargs, parameters = kwargs or {}, func._schema.arguments
        named = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        written = list(tensors_in([named.get(each.name) for each in parameters if each.is_write]))
        self.overwritten += [(each, each.clone()) for each in written]
        self.calls.append(Call(func, args, kwargs, func(*args, **kwargs), written))
        return self.calls[-1].result


def _needed(calls: list[Call], result: Any) -> list[Call]:
    """A view still shows its base, a constant keeps its value, and some results are never read."""
    changing, made, computing = memory_of([call.written for call in calls]), set[int](), []
    for call in calls:
        given = set() if call.op.overloadpacket in _READ_ONLY_A_SHAPE else memory_of([call.args, call.kwargs])
        changing |= given - made  # weights and arguments
        made |= (own := memory_of(call.result))
        if call.written or (not own <= given and (given | own) & changing):
            computing.append(call)
            changing |= own
    read, needed = memory_of(result), []
    for call in reversed(computing):
        if call.written or memory_of(call.result) & read:
            # Detached, so that no kernel looks for gradients.
            needed.append(Call(call.op, *tree_map_only(Tensor, Tensor.detach, call[1:])))
            read |= memory_of([call.args, call.kwargs])
    return needed[::-1]
