"""NumPy's kernels for ops whose result is exactly rounded, and so the same. It starts one in a third of
torch's time, which on small arrays is all that counts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from mex_torch.tape.recording import Call, map_tensors

aten = torch.ops.aten

_LARGEST = 2**15  # from here torch shares the work between threads

_UFUNCS = {
    aten.add: np.add,
    aten.add_: np.add,
    aten.sub: np.subtract,
    aten.mul: np.multiply,
    aten.div: np.divide,
    aten.neg: np.negative,
    aten.reciprocal: np.reciprocal,
}
# Each puts a gradient into part of a tensor of zeros. These give that part.
_PARTS: dict[Any, Callable[..., torch.Tensor]] = {
    aten.select_backward: torch.select,
    aten.slice_backward: aten.slice,
    aten.diagonal_backward: torch.diagonal,
}


def numpy_kernel(call: Call) -> Callable[[], object] | None:
    if not (isinstance(call.result, torch.Tensor) and call.result.is_cpu and call.result.numel() < _LARGEST):
        return None
    op, (args, out) = call.op.overloadpacket, map_tensors(torch.Tensor.numpy, [call.args, call.result])

    def applying(ufunc: np.ufunc, *operands: Any) -> Callable[[], object]:
        arrays = (each if isinstance(each, np.ndarray) else np.array(each, out.dtype) for each in operands)
        return partial(ufunc, *arrays, out, dtype=out.dtype)

    if op in (aten.clone, aten._to_copy):
        return partial(np.copyto, out, args[0], "unsafe")
    if call.kwargs or out.dtype.kind != "f":
        return None
    if op in _UFUNCS and len(args) == _UFUNCS[op].nin:
        return applying(_UFUNCS[op], *args)
    if op in _PARTS:
        return partial(np.copyto, _PARTS[op](call.result, *args[2:]).numpy(), args[0])
    if op is aten.cat:
        return partial(np.concatenate, args[0], args[1] if args[1:] else 0, out)
    if call.op is aten.pow.Tensor_Scalar and args[1] in (1, 2):
        return applying(np.positive if args[1] == 1 else np.square, args[0])
    if op is aten.clamp and args[1] is None:
        return partial(np.minimum, args[0], args[2], out=out, dtype=out.dtype)
    return None
