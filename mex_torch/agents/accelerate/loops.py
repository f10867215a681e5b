"""C functions over tensors whose shapes and strides are known."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
}


class CFunction(NamedTuple):
    """Its parameters and body, and the tensors whose addresses it is called with."""

    definition: str
    tensors: list[Tensor]


Functions = Iterator[CFunction]


class Untranslatable(Exception):
    """This form of a kernel is left to torch."""


def require(condition: object) -> None:
    if not condition:
        raise Untranslatable


def require_dense(*tensors: Tensor) -> None:
    require(all(each.dtype == torch.float32 and each.is_contiguous() for each in tensors))


def literal(number: Any) -> str:
    return (
        repr(float(number) if isinstance(number, float) else int(number))
        .replace("inf", "INFINITY")
        .replace("nan", "NAN")
    )


def calling(name: str, *arguments: Any) -> CFunction:
    """A call of a function in kernels.h. A tensor stands for its address, and None for a null one."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    numbers = iter(range(len(tensors)))
    texts = (f"t{next(numbers)}" if isinstance(each, Tensor) else literal(each or 0) for each in arguments)
    parameters = ", ".join(f"{C_TYPES[each.dtype]} *t{at}" for at, each in enumerate(tensors))
    return CFunction(f"({parameters}) {{ {name}({', '.join(texts)}); }}", tensors)


def loop(statement: str, *operands: Any, cast_to: torch.dtype | None = None) -> CFunction:
    """`statement` at each element of the `operands`, which broadcast.

    It writes `{0}`, the first one's. The others are read as `cast_to`.
    """
    broadcast = torch.broadcast_tensors(*(each for each in operands if isinstance(each, Tensor)))
    if not broadcast[0].numel():
        return CFunction("(void) {}", [])
    axes = _axes(broadcast)
    by_address = {each.data_ptr(): each for each in broadcast}  # two `restrict` pointers may not be the same
    names, strides = {address: f"t{at}" for at, address in enumerate(by_address)}, iter(range(len(broadcast)))
    texts = []
    for place, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            column = next(strides)
            index = " + ".join(
                f"i{at} * {steps[column]}" for at, (_, steps) in enumerate(axes) if steps[column]
            )
            text = f"{names[broadcast[column].data_ptr()]}[{index or 0}]"
        else:
            text = literal(operand)
        texts.append(f"(({C_TYPES[cast_to]}){text})" if place and cast_to else text)
    parameters = ", ".join(f"{C_TYPES[each.dtype]} *restrict {names[at]}" for at, each in by_address.items())
    loops = "".join(f"for (int64_t i{at} = 0; i{at} < {size}; i{at}++) " for at, (size, _) in enumerate(axes))
    return CFunction(
        f"({parameters}) {{ {loops}{{ {statement.format(*texts)}; }} }}", list(by_address.values())
    )


def copy(out: Tensor, source: Any) -> CFunction:
    return loop("{0} = {1}", out, source)


def _axes(tensors: list[Tensor]) -> list[tuple[int, list[int]]]:
    """The size of each loop, outermost first, and every tensor's stride in it. Adjoining axes are merged."""
    shape = tensors[0].shape
    strides = [[each.stride(axis) for each in tensors] for axis in range(len(shape))]
    # Memory is walked in the order of the first tensor that is not broadcast.
    leader = max(
        range(len(tensors)),
        key=lambda at: math.prod(size for size, steps in zip(shape, strides, strict=True) if steps[at]),
    )
    axes: list[tuple[int, list[int]]] = []
    for size, steps in sorted(zip(shape, strides, strict=True), key=lambda axis: -axis[1][leader]):
        if axes and size != 1 and axes[-1][1] == [size * step for step in steps]:
            axes[-1] = axes[-1][0] * size, steps
        elif size != 1:
            axes.append((size, steps))
    return axes
