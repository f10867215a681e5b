"""torch's kernels, as C. One that is missing here is left to torch, and so is only slower."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mex_torch.agents.accelerate import layers
from mex_torch.agents.accelerate.loops import (
    C_TYPES,
    CFunction,
    Functions,
    Untranslatable,
    calling,
    copy,
    loop,
    require,
    require_dense,
)
from mex_torch.agents.accelerate.recording import Call, tensors_in
from mex_torch.agents.accelerate.replaying import PARTS

# By the names in torch's schemas. Arguments are read in the result's type, and NaN passes through.
_ELEMENTWISE = {
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "neg": "-{self}",
    "abs": "{self} < 0 ? -{self} : {self}",
    "reciprocal": "1 / {self}",
    "sqrt": "sqrt({self})",
    "rsqrt": "1 / sqrt({self})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "lerp": "LERP({self}, {end}, {weight})",
    "relu": "{self} < 0 ? 0 : {self}",
    "clamp": "MIN(MAX({self}, {min}), {max})",
    "where": "{condition} ? {self} : {other}",
    "masked_fill": "{mask} ? {value} : {self}",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "sigmoid_backward": "{grad_output} * {output} * (1 - {output})",
    "exp": "EXP({self})",
    "sigmoid": "1 / (1 + EXP(-{self}))",
    "tanh": "TANH({self})",
    "log": "log({self})",
    "sinh": "SINH({self})",
    "cosh": "(EXP({self}) + EXP(-{self})) / 2",
    "clone": "{self}",
    "copy": "{src}",
    "fill": "{value}",
    "zeros": "0",
    "new_zeros": "0",
    "zeros_like": "0",
}
_COMPARISONS = {
    "eq": "{self} == {other}",
    "ne": "{self} != {other}",
    "lt": "{self} < {other}",
    "le": "{self} <= {other}",
    "gt": "{self} > {other}",
    "ge": "{self} >= {other}",
    "logical_and": "{self} && {other}",
    "logical_or": "{self} || {other}",
}
_ON_BOOLEANS = {
    "bitwise_not": "!{self}",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "clone": "{self}",
    "copy": "{src}",
    "where": _ELEMENTWISE["where"],
}
_POWERS = {
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    0.5: "sqrt({self})",
    -0.5: "1 / sqrt({self})",
}
_REDUCTIONS = {
    "sum": (0, "{0} += {1}"),
    "mean": (0, "{0} += {1}"),
    "amax": (-math.inf, "{0} = MAX({0}, {1})"),
    "amin": (math.inf, "{0} = MIN({0}, {1})"),
}

_MOST_LOGARITHMS = 512  # C takes them one at a time, and torch as vectors


def translate(call: Call) -> list[CFunction] | None:
    name, parameters = call.op.overloadpacket.__name__.strip("_"), call.op._schema.arguments
    given = dict(zip((each.name for each in parameters), call.args, strict=False)) | call.kwargs
    arguments = {each.name: each.default_value for each in parameters} | given
    try:
        require(all(each.dtype in C_TYPES for each in tensors_in(call[1:])))
        if name in _OTHERS:
            return list(_OTHERS[name](call.result, *arguments.values()))
        if name in _REDUCTIONS:
            return list(_reduction(name, call.result, arguments["self"], arguments.get("dim")))
        if part := PARTS.get(call.op.overloadpacket):
            return [copy(call.result, 0), copy(part(call.result, *call.args[2:]), call.args[0])]
        return [_elementwise(name, call.result, arguments)]
    except Untranslatable:
        return None


def _elementwise(name: str, out: Tensor, arguments: dict[str, Any]) -> CFunction:
    expression = _POWERS.get(arguments["exponent"]) if name == "pow" else _ELEMENTWISE.get(name)
    require(isinstance(out, Tensor) and not arguments.get("rounding_mode"))
    require(name != "log" or out.numel() <= _MOST_LOGARITHMS)
    dtype = out.dtype
    if name in _COMPARISONS:
        expression, dtype = _COMPARISONS[name], torch.result_type(arguments["self"], arguments["other"])
    elif dtype == torch.bool:  # a C cast to a byte does not give 0 or 1
        expression = _ON_BOOLEANS.get(name) if name != "copy" or arguments["src"].dtype == dtype else None
    elif name == "to_copy":
        expression = "{self}"
    elif name == "clamp":
        limit = math.inf if out.is_floating_point() else 2**63 - 1
        bounds = {"min": -limit, "max": limit}
        arguments = arguments | {end: bound for end, bound in bounds.items() if arguments[end] is None}
    require(expression and (dtype == torch.float32 or not re.search("EXP|TANH|SINH", expression)))
    assert expression is not None
    used = [each for each in arguments if f"{{{each}}}" in expression]
    numbered = expression.format(**{each: f"{{{at}}}" for at, each in enumerate(used, 1)})
    return loop("{0} = " + numbered, out, *(arguments[each] for each in used), cast_to=dtype)


def _kept(out: Tensor, source: Tensor, axes: Any) -> Tensor:
    """A reduction's result, with its reduced axes in place."""
    reduced = [axis % source.ndim for axis in axes] if axes and source.ndim else range(source.ndim)
    return out.view([1 if axis in reduced else size for axis, size in enumerate(source.shape)])


def _reduction(name: str, out: Tensor, source: Tensor, axes: Any) -> Functions:
    start, statement = _REDUCTIONS[name]
    require(out.numel() and source.numel())
    require(out.is_floating_point() or name == "sum")
    yield copy(out, start)
    yield loop(statement, _kept(out, source, axes), source, cast_to=out.dtype)
    if name == "mean":
        yield loop("{0} /= {1}", out, source.numel() // out.numel())


def _argmax(out: Tensor, source: Tensor, axis: int | None, keepdim: bool) -> Functions:
    require(source.ndim and (axis is not None or source.ndim == 1))
    size, stride, at = source.size(axis or 0), source.stride(axis or 0), "(&{1})"
    search = f"if (BEATS({at}[k * {stride}], {at}[best * {stride}])) best = k"
    statement = f"int64_t best = 0; for (int64_t k = 1; k < {size}; k++) {search}; {{0}} = best"
    yield loop(statement, _kept(out, source, [axis or 0]), source.narrow(axis or 0, 0, 1))


def _max(out: Any, source: Tensor, axis: Any = None, keepdim: bool = False) -> Functions:
    require(isinstance(axis, int))
    yield from _reduction("amax", out[0], source, [axis])
    yield from _argmax(out[1], source, axis, keepdim)


def _along(table: Tensor, axis: int, index: Tensor) -> Tensor:
    """Shaped like `index`: the first of the elements of `table` that each index chooses among."""
    return table.as_strided(
        index.shape, [0 if at == axis % table.ndim else step for at, step in enumerate(table.stride())]
    )


def _gather(out: Tensor, table: Tensor, axis: int, index: Tensor, *_: Any) -> Functions:
    yield loop(f"{{0}} = (&{{1}})[{{2}} * {table.stride(axis)}]", out, _along(table, axis, index), index)


def _scatter_add(out: Tensor, start: Tensor, axis: int, index: Tensor, source: Tensor) -> Functions:
    require(index.shape == source.shape)
    yield copy(out, start)
    yield loop(f"(&{{0}})[{{2}} * {out.stride(axis)}] += {{1}}", _along(out, axis, index), source, index)


def _spread(index: Tensor, axis: int, like: Tensor) -> Tensor:
    require(index.ndim == 1)
    return index.view([-1 if at == axis % like.ndim else 1 for at in range(like.ndim)]).expand_as(like)


def _index_select(out: Tensor, table: Tensor, axis: int, index: Tensor) -> Functions:
    return _gather(out, table, axis, _spread(index, axis, out))


def _index_add(
    out: Tensor, start: Tensor, axis: int, index: Tensor, source: Tensor, alpha: float
) -> Functions:
    require(alpha == 1)
    return _scatter_add(out, start, axis, _spread(index, axis, source), source)


def _cat(out: Tensor, parts: list[Tensor], axis: int) -> Functions:
    for place, part in zip(out.split([each.size(axis) for each in parts], axis), parts, strict=True):
        yield copy(place, part)


def _stack(out: Tensor, parts: list[Tensor], axis: int) -> Functions:
    return _cat(out, [each.unsqueeze(axis) for each in parts], axis)


def _foreach_add(_: None, tensors: list[Tensor], number: Any, *rest: Any) -> Functions:
    require(isinstance(number, int | float))
    return (loop("{0} += {1}", each, number) for each in tensors)


def _foreach_lerp(_: None, tensors: list[Tensor], goals: list[Tensor], rates: Any) -> Functions:
    for at, (tensor, goal) in enumerate(zip(tensors, goals, strict=True)):
        rate = rates if isinstance(rates, int | float) else rates[at]
        yield loop("{0} = LERP({0}, {1}, {2})", tensor, goal, rate, cast_to=tensor.dtype)


def _adam(_: None, *arguments: Any) -> Functions:
    *lists, _, steps, rate, beta1, beta2, decay, eps, amsgrad, maximize, scale, found_inf = arguments
    require(maximize and not (decay or amsgrad) and scale is found_inf is None)
    if not isinstance(rate, Tensor):
        rate = torch.tensor(rate)
    require(rate.dtype == torch.float32)
    for tensors in zip(*lists, steps, strict=True):
        require_dense(*tensors)
        yield calling("adam", tensors[0].numel(), *tensors, rate, beta1, beta2, eps)


_OTHERS: dict[str, Callable[..., Functions]] = {
    "argmax": _argmax,
    "max": _max,
    "gather": _gather,
    "scatter_add": _scatter_add,
    "index_select": _index_select,
    "index_add": _index_add,
    "cat": _cat,
    "stack": _stack,
    "mm": layers.product,
    "bmm": layers.product,
    "addmm": layers.affine,
    "baddbmm": layers.affine,
    "native_layer_norm": layers.layer_norm,
    "native_layer_norm_backward": layers.layer_norm_backward,
    "convolution": layers.convolution,
    "convolution_backward": layers.convolution_backward,
    "mkldnn_rnn_layer": layers.lstm,
    "mkldnn_rnn_layer_backward": layers.lstm_backward,
    "foreach_add": _foreach_add,
    "foreach_lerp": _foreach_lerp,
    "fused_adam": _adam,
}
