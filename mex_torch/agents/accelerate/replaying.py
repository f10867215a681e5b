"""Running recorded kernels again, with no autograd and little allocation. It gives the same bits."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mex_torch.agents.accelerate.recording import Call, aten

Kernel = Callable[[], object]

# These are exactly rounded, and so the same in NumPy, which starts a kernel in a third of torch's time.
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
PARTS: dict[Any, Callable[..., Tensor]] = {
    aten.select_backward: torch.select,
    aten.slice_backward: aten.slice,
    aten.diagonal_backward: torch.diagonal,
}
_LARGEST_FOR_NUMPY = 2**15  # from here torch shares the work between threads


def in_turn(kernels: list[Kernel]) -> Kernel:
    def run() -> None:
        with torch.inference_mode(), np.errstate(all="ignore"):
            for kernel in kernels:
                kernel()

    return run


def bind(call: Call) -> Kernel:
    """The quickest way to run `call` into the memory of its recorded result."""
    if kernel := _numpy_kernel(call):
        return kernel
    # `torch.add` costs half of what `torch.ops.aten.add` does.
    function = getattr(torch, call.op.overloadpacket.__name__, call.op)
    if call.written:
        return partial(function, *call.args, **call.kwargs)
    compute = partial(call.op, *call.args, **call.kwargs)
    if isinstance(out := call.result, Tensor):
        candidates = (
            [partial(torch.clamp_min, *call.args, 0, out=out)] if call.op is aten.relu.default else []
        )
        candidates.append(partial(function, *call.args, **call.kwargs, out=out))
        if overload := getattr(call.op.overloadpacket, "grad_input", None):
            candidates.append(partial(overload, *call.args, **call.kwargs, grad_input=out))
        for kernel in candidates:  # torch has no table of the ops that take `out`
            with suppress(TypeError, RuntimeError):
                # An empty tensor takes any shape, where `out` would be resized, with a warning.
                trial = out.new_empty(0)
                kernel(**{"grad_input" if kernel.func is overload else "out": trial})
                if trial.shape == out.shape:
                    kernel()
                    if torch.equal(out, compute()):
                        return kernel
        return lambda: out.copy_(compute())
    wanted = [(index, each) for index, each in enumerate(call.result) if each is not None]
    with suppress(TypeError):
        function(*call.args, **call.kwargs)
        compute = partial(function, *call.args, **call.kwargs)

    if call.op is aten.mkldnn_rnn_layer.default and call.result[-1] is not None:
        # Only with gradients on does it keep what its backward pass needs.
        compute = torch.inference_mode(False)(torch.enable_grad()(compute))

    def copy_results() -> None:
        results = compute()
        for index, place in wanted:
            place.copy_(results[index])

    return copy_results


def _numpy_kernel(call: Call) -> Kernel | None:
    if not (
        isinstance(call.result, Tensor) and call.result.is_cpu and call.result.numel() < _LARGEST_FOR_NUMPY
    ):
        return None
    op, (args, out) = call.op.overloadpacket, tree_map_only(Tensor, Tensor.numpy, [call.args, call.result])

    def applying(ufunc: np.ufunc, *operands: Any) -> Kernel:
        arrays = (each if isinstance(each, np.ndarray) else np.array(each, out.dtype) for each in operands)
        return partial(ufunc, *arrays, out, dtype=out.dtype)

    if op in (aten.clone, aten._to_copy):
        return partial(np.copyto, out, args[0], "unsafe")
    if call.kwargs or out.dtype.kind != "f":
        return None
    if op in _UFUNCS and len(args) == _UFUNCS[op].nin:
        return applying(_UFUNCS[op], *args)
    if op in PARTS:
        return partial(np.copyto, PARTS[op](call.result, *args[2:]).numpy(), args[0])
    if op is aten.cat:
        return partial(np.concatenate, args[0], args[1] if args[1:] else 0, out)
    if call.op is aten.pow.Tensor_Scalar and args[1] in (1, 2):
        return applying(np.positive if args[1] == 1 else np.square, args[0])
    if op is aten.clamp and args[1] is None:
        return partial(np.minimum, args[0], args[2], out=out, dtype=out.dtype)
    return None


def cuda_graph(run: Kernel, device: torch.device) -> Kernel:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        # Libraries set up their workspaces at the first call on a stream, which a capture forbids.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        with torch.cuda.graph(graph, stream=stream):
            run()
    vars(graph)["kernels"] = run  # a graph does not keep the tensors that it uses alive
    return graph.replay
