"""Merging tapes that differ only in their numbers, so that one kernel does the work of all."""

from typing import Any

import torch
from torch import Tensor

from mex_torch.tape.products import PRODUCTS, product
from mex_torch.tape.recording import Call, Tape, map_tensors, record, tensors_in

aten = torch.ops.aten


class Stacker:
    """Each tensor gains a leading axis, with a slice for each tape. No kernel mixes slices.

    The tapes' own leaves and results move into those slices, so their owners still see them. Any other
    replay of them is then out of date.
    """

    def __init__(self) -> None:
        self._stacks: dict[int, tuple[Tensor, tuple[Tensor, ...]]] = {}

    def merge(self, tapes: list[Tape[Any]]) -> Tape[list[Tensor]]:
        leaves = [self._stack(each) for each in zip(*(tape.leaves() for tape in tapes), strict=True)]
        merged = record(lambda: tapes[0].interpret(leaves, lambda call: _on_stacks(call, len(tapes))))
        for index, tape in enumerate(tapes):
            for own, stack in zip(tensors_in(tape.result), merged.result, strict=True):
                _move(own, stack[index])
            tape.locate_inputs()
        return merged

    def _stack(self, tensors: tuple[Tensor, ...]) -> Tensor:
        """Once for each, since the tapes of different paths share weights."""
        if id(tensors[0]) not in self._stacks:
            stack = torch.stack([each.detach() for each in tensors])
            for tensor, place in zip(tensors, stack, strict=True):
                _move(tensor, place)
            self._stacks[id(tensors[0])] = stack, tensors
        return self._stacks[id(tensors[0])][0]


def _move(tensor: Tensor, place: Tensor) -> None:
    """Through DLPack it gets a storage of its own. Saving a plain view would save all the slices."""
    tensor.data = torch.from_dlpack(place)


def _on_stacks(call: Call, count: int) -> Any:
    """vmap has a rule for most ops. Those here it lacks, or does with needless copies."""
    op, args, kwargs = call.op, list(call.args), call.kwargs
    if op.overloadpacket is aten._fused_adam_:
        return op(*args[:-1], [steps[0] for steps in args[-1]], **kwargs)
    if op is aten._foreach_lerp_.List:
        return op(
            *args[:2], [_widened(rate, weights.ndim) for weights, rate in zip(args[0], args[2], strict=True)]
        )
    if op is aten._foreach_lerp_.Scalar or (op is aten.add_.Tensor and not isinstance(args[1], Tensor)):
        return op(*args, **kwargs)
    if op in PRODUCTS:
        members = call.result.shape[0]
        flat = [each.expand(count, members, -1, -1).flatten(end_dim=1) for each in args]
        return product(*flat).unflatten(0, (count, members))
    if op is aten.native_layer_norm.default or op is aten.native_layer_norm_backward.default:
        return op(*args, **kwargs)
    if op is aten.view.default:
        return args[0].reshape(count, *call.result.shape)
    tensors = list(tensors_in([args, kwargs]))
    if not tensors:
        return op(*args, **kwargs).expand(count, *call.result.shape)
    if torch.Tag.pointwise in op.tags and any(each.dtype != torch.float64 for each in tensors):
        # A float64 number takes the type of the tensor that it meets, which a stack of them would not.
        tensors = [each.float() if each.dtype == torch.float64 else each for each in tensors]

    def on_one(*slices: Tensor) -> Any:
        remaining = iter(slices)
        own_args, own_kwargs = map_tensors(lambda _: next(remaining), [args, kwargs])
        return op(*own_args, **own_kwargs)

    return torch.vmap(on_one)(*tensors)


def _widened(stack: Tensor, ndim: int) -> Tensor:
    return stack.view(-1, *[1] * (ndim - 1))
