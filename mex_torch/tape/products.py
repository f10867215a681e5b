"""Matrix products for stacked and compiled tapes, which need not round as the plain run does."""

import torch
from torch import Tensor

PRODUCTS = (torch.ops.aten.bmm.default, torch.ops.aten.baddbmm.default)

_FEW_COLUMNS, _MANY_ROWS = 12, 32


def product(*operands: Tensor) -> Tensor:
    """`bmm` or `baddbmm`. With few columns, as in a last layer, MKL is far faster at the transposed one."""
    *bias, left, right = operands
    if right.shape[-1] > _FEW_COLUMNS or min(left.shape[1:]) < _MANY_ROWS or not left.is_cpu:
        return torch.baddbmm(bias[0], left, right) if bias else torch.bmm(left, right)
    result = torch.bmm(right.mT.contiguous(), left.mT).mT.contiguous()
    return result + bias[0] if bias else result
