"""The layers of networks, as C: products, layer norm, convolutions and the LSTM.

Each takes its result, and then the arguments of torch's kernel. A tensor made here is scratch memory.
"""

import math
from typing import Any

import torch
from torch import Tensor

from mex_torch.agents.accelerate.loops import (
    CFunction,
    Functions,
    calling,
    copy,
    loop,
    require,
    require_dense,
)

# In multiplications. Torch takes larger convolutions, and with several threads, larger products.
_LARGE = 2**22


def product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Functions:
    size = out.numel() * left.size(-1)
    require_dense(out)
    require(size)
    require(size <= _LARGE or torch.get_num_threads() == 1)
    if bias is not None and bias.expand_as(out).stride()[-2:] != (0, 1):
        require(out.size(-2) == 1 and bias.expand_as(out).stride(-1) == 1)
    parts = out, left, right, out if bias is None else bias.expand_as(out)
    for c, a, b, row in zip(*parts, strict=True) if out.ndim == 3 else [parts]:
        yield calling(
            "product", *c.shape, len(b), c, a, *a.stride(), b, *b.stride(), None if bias is None else row
        )


def affine(out: Tensor, bias: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Functions:
    require(beta == alpha == 1)
    return product(out, left, right, bias)


def layer_norm(out: Any, source: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Functions:
    require(weight is bias is None)
    require_dense(source, *out)
    yield calling("layer_norm", out[1].numel(), math.prod(shape), source, *out, eps)


def layer_norm_backward(
    out: Any,
    gradient: Tensor,
    source: Tensor,
    shape: list[int],
    mean: Tensor,
    scale: Tensor,
    weight: Any,
    bias: Any,
    _: Any,
) -> Functions:
    require(weight is bias is None)
    require_dense(source, mean, scale, out[0])
    if not gradient.is_contiguous():
        strided, gradient = gradient, torch.empty_like(source)
        yield copy(gradient, strided)
    yield calling(
        "layer_norm_backward", mean.numel(), math.prod(shape), gradient, source, mean, scale, out[0]
    )


def _column_sums(out: Tensor, rows: Tensor) -> Functions:
    yield copy(out, 0)
    yield loop("{0} += {1}", out, rows)


def _patches(maps: Tensor, weight: Tensor, stride: list[int]) -> Tensor:
    """[batch, height, width, channels] → a view, [batch, rows, columns, kernel height, width, channels]."""
    return (
        maps.unfold(1, weight.size(2), stride[0])
        .unfold(2, weight.size(3), stride[1])
        .permute(0, 1, 2, 4, 5, 3)
    )


def _padded(source: Tensor, padding: list[int]) -> tuple[Tensor, Tensor]:
    """Zeros with channels last, and the part of them that is shaped like `source`."""
    (batch, channels, height, width), (top, left) = source.shape, padding
    padded = source.new_zeros(batch, height + 2 * top, width + 2 * left, channels)
    return padded, padded[:, top : top + height, left : left + width].permute(0, 3, 1, 2)


def _unfolded(
    maps: Tensor, source: Tensor, weight: Tensor, stride: list[int], padding: list[int], *rest: Any
) -> tuple[Tensor, list[CFunction]]:
    """A row for each patch, so that a convolution is a product; and the functions that fill it in."""
    dilation, is_transposed, _, groups = rest[:4]
    require(
        (list(dilation), is_transposed, groups) == ([1, 1], False, 1)
        and maps.numel() * weight[0].numel() <= _LARGE
    )
    require_dense(maps.permute(0, 2, 3, 1))
    padded, inside = _padded(source, padding)
    patches = _patches(padded, weight, stride)
    rows = patches.new_empty(patches.shape)
    return rows.view(-1, weight[0].numel()), [copy(inside, source), copy(rows, patches)]


def convolution(out: Tensor, source: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Functions:
    rows, filling = _unfolded(out, source, weight, *options)
    matrix = weight.new_empty(weight.permute(2, 3, 1, 0).shape)
    yield from (*filling, copy(matrix, weight.permute(2, 3, 1, 0)))
    yield from product(out.permute(0, 2, 3, 1).flatten(end_dim=2), rows, matrix.flatten(end_dim=2), bias)


def convolution_backward(
    out: Any, gradient: Tensor, source: Tensor, weight: Tensor, _: Any, *options: Any
) -> Functions:
    (to_source, to_weight, to_bias), (stride, padding, *_) = out, options
    require(to_weight is not None and to_bias is not None)
    rows, filling = _unfolded(gradient, source, weight, *options)
    gradient, matrix = (
        gradient.permute(0, 2, 3, 1).flatten(end_dim=2),
        weight.new_empty(weight.permute(2, 3, 1, 0).shape),
    )
    yield from (
        *filling,
        *product(matrix.flatten(end_dim=2), rows.T, gradient),
        *_column_sums(to_bias, gradient),
    )
    yield copy(to_weight.permute(2, 3, 1, 0), matrix)
    if to_source is not None:
        padded, inside = _padded(source, padding)
        patches = _patches(padded, weight, stride)
        yield from (
            copy(matrix, weight.permute(2, 3, 1, 0)),
            *product(rows, gradient, matrix.flatten(end_dim=2).T),
        )
        yield from (
            copy(padded, 0),
            loop("{0} += {1}", patches, rows.view(patches.shape)),
            copy(to_source, inside),
        )


def _lstm_record(workspace: Tensor | None, outputs: Tensor) -> Tensor:
    """[steps, batch, 5, width]: the four gates and the cell, which the backward pass needs."""
    shape = *outputs.shape[:2], 5, outputs.size(2)
    if workspace is None or not workspace.numel():
        return outputs.new_empty(shape)
    require(workspace.numel() >= 4 * math.prod(shape))
    return workspace[: 4 * math.prod(shape)].view(torch.float32).view(shape)


def lstm(out: Any, source: Tensor, *arguments: Any) -> Functions:
    """`source` is [steps, batch, features]."""
    (outputs, last_output, last_cell, workspace), (steps, batch, _) = out, source.shape
    input_weight, memory_weight, bias, second_bias, output, cell, is_reversed, lengths, mode = arguments[:9]
    require(not (is_reversed or lengths) and mode == 2 and bias.ndim == 1)
    require_dense(source, outputs)
    record, output, cell = _lstm_record(workspace, outputs), output.view(batch, -1), cell.view(batch, -1)
    driven, recalled = source.new_empty(steps, batch, len(bias)), source.new_empty(batch, len(bias))
    yield from product(driven.flatten(end_dim=1), source.flatten(end_dim=1), input_weight.T, bias)
    matrix = memory_weight.T if steps == 1 else memory_weight.new_empty(memory_weight.T.shape)
    yield from [] if steps == 1 else [copy(matrix, memory_weight.T)]
    for step in range(steps):
        yield from product(recalled, output, matrix, second_bias)
        yield calling(
            "lstm_step",
            *cell.shape,
            driven[step],
            recalled,
            cell,
            cell.stride(0),
            record[step],
            outputs[step],
        )
        output, cell = outputs[step], record[step, :, 4]
    yield from (copy(last_output, output), copy(last_cell, cell))


def lstm_backward(out: Any, source: Tensor, *arguments: Any) -> Functions:
    to_source, to_input_weight, to_memory_weight, to_bias, to_second_bias, to_output, to_cell = out
    input_weight, memory_weight, bias, _, first_output, first_cell, outputs, _, _, *gradients = arguments[:12]
    (is_reversed, mode), lengths, (steps, batch, width) = arguments[12:14], arguments[19], outputs.shape
    require(not (is_reversed or lengths) and mode == 2 and bias.ndim == 1)
    require_dense(source, outputs)
    record, to_gates = _lstm_record(arguments[-1], outputs), source.new_empty(steps, batch, 4 * width)
    direct, before = outputs.new_empty(outputs.shape), outputs.new_empty(outputs.shape)
    to_output, to_cell = to_output.view(batch, width), to_cell.view(batch, width)
    for place, gradient in zip((direct, to_output, to_cell), gradients, strict=True):
        yield copy(place, 0 if gradient is None else gradient)
    for step in reversed(range(steps)):
        cell = record[step - 1, :, 4] if step else first_cell.view(batch, width)
        yield calling(
            "lstm_step_backward",
            batch,
            width,
            record[step],
            cell,
            cell.stride(0),
            direct[step],
            to_output,
            to_cell,
            to_gates[step],
        )
        yield from product(to_output, to_gates[step], memory_weight)
    to_gates = to_gates.flatten(end_dim=1)
    yield from (copy(before[0], first_output), copy(before[1:], outputs[:-1]))
    yield from product(to_memory_weight, to_gates.T, before.flatten(end_dim=1))
    yield from product(to_input_weight, to_gates.T, source.flatten(end_dim=1))
    yield from product(to_source.view(steps * batch, -1), to_gates, input_weight)
    yield from (*_column_sums(to_bias, to_gates), copy(to_second_bias, to_bias))
