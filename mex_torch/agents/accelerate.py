"""Running a function of tensors faster than torch's eager mode. No other file knows how.

The function's kernels, its backward pass's too, are recorded once for each shape of its arguments.
Later calls copy in their arguments and run those kernels over the same memory, with no autograd.
That gives the same bits. With `compiles`, the kernels are fused by Inductor, or captured as a CUDA graph.
If any of this fails, the function runs as it is written.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mex_torch.data.tensors import map_leaves, to_tensor, to_tensors

aten = torch.ops.aten

Kernel = Callable[[], object]

# What they give depends on more than their arguments' shapes and values, or goes back to Python.
_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}
_READ_ONLY_A_SHAPE = {aten.ones_like, aten.zeros_like, aten.new_zeros}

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
_PARTS: dict[Any, Callable[..., Tensor]] = {
    aten.select_backward: torch.select,
    aten.slice_backward: aten.slice,
    aten.diagonal_backward: torch.diagonal,
}
_LARGEST_FOR_NUMPY = 2**15  # from here torch shares the work between threads


class _Call(NamedTuple):
    """One kernel, as it was recorded."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    written: list[Tensor]  # the arguments that it changes in place


class _Recording(NamedTuple):
    """A function for one shape of its arguments."""

    run: Kernel
    inputs: list[Any]  # where each argument goes: an array on the CPU, and otherwise a tensor
    result: Any


class Accelerated:
    """`function`, taking tuples of arrays where it takes tensors. A result is good until the next call.

    If `is_pure`, all that it reads or changes must be in tensors: its arguments, or state that is changed in
    place. Keyword arguments are passed as they are, and must not affect the result of a pure function.
    """

    def __init__(
        self, function: Callable[..., Any], device: torch.device, is_pure: bool, compiles: bool
    ) -> None:
        self._function, self._device, self._compiles = function, device, compiles
        self._recordings: dict[tuple[Any, ...], _Recording] | None = {} if is_pure else None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._recordings is None:
            return self._function(*to_tensors(arguments, self._device), **keywords)
        values = _flatten(arguments, [])
        shapes = tuple([value if value is None else value.shape for value in values])
        if (recording := self._recordings.get(shapes)) is None:
            try:
                recording = self._recordings[shapes] = self._record(arguments, keywords)
            # An error of the function's own is raised again by the plain call.
            except Exception:
                self._recordings = None
                return self(*arguments, **keywords)
        for place, value in zip(recording.inputs, values, strict=True):
            if type(place) is np.ndarray:
                place[...] = value
            elif place is not None:
                place.copy_(to_tensor(value, self._device))
        recording.run()
        return recording.result

    def _record(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Recording:
        inputs = map_leaves(lambda value: to_tensor(value, self._device).clone(), arguments)
        recorder = _Recorder()
        try:
            with recorder:
                result = self._function(*inputs, **keywords)
            written = list(_tensors([call.written for call in recorder.calls]))
            expected = [each.clone() for each in (*written, *_tensors(result))]
        finally:
            for tensor, before in reversed(recorder.overwritten):
                tensor.data.copy_(before)
        run = _by_kernels(recorder.calls, result)
        with _undone(written):
            run()
            if not all(map(torch.equal, (*written, *_tensors(result)), expected)):
                raise RuntimeError("the replayed kernels gave another result")
        if self._compiles:
            # What the compiler raises depends on what is missing.
            try:
                with _undone(written), warnings.catch_warnings(action="ignore"):  # torch's, of its internals
                    run = (
                        _cuda_graph(run, self._device)
                        if self._device.type == "cuda"
                        else _fused(recorder.calls, result)
                    )
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                warnings.warn(f"--compile failed, so the run goes on without it. {reason}", stacklevel=1)
        places = [each.numpy() if each is not None and each.is_cpu else each for each in _flatten(inputs, [])]
        return _Recording(run, places, result)


def _flatten(tree: tuple[Any, ...], leaves: list[Any]) -> list[Any]:
    """It runs at every call, where torch's own would take a tenth of an update."""
    for each in tree:
        _flatten(each, leaves) if isinstance(each, tuple) else leaves.append(each)
    return leaves


def _tensors(tree: Any) -> Iterator[Tensor]:
    return (each for each in tree_leaves(tree) if isinstance(each, Tensor))


def _memory(tree: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in _tensors(tree)}


@contextmanager
def _undone(written: list[Tensor]) -> Iterator[None]:
    before = [each.detach().clone() for each in written]
    try:
        yield
    finally:
        for tensor, value in zip(written, before, strict=True):
            tensor.data.copy_(value)


class _Recorder(TorchDispatchMode):
    """Notes each kernel that runs, and what it overwrites."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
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
        written = list(_tensors([named.get(each.name) for each in parameters if each.is_write]))
        self.overwritten += [(each, each.clone()) for each in written]
        self.calls.append(_Call(func, args, kwargs, func(*args, **kwargs), written))
        return self.calls[-1].result


def _leaves(calls: list[_Call]) -> list[Tensor]:
    """The tensors that `calls` read and did not make: weights, optimiser state and arguments."""
    leaves, made = dict[int, Tensor](), set[int]()
    for call in calls:
        leaves |= {id(each): each for each in _tensors([call.args, call.kwargs]) if id(each) not in made}
        made.update(map(id, _tensors(call.result)))
    return list(leaves.values())


def _by_kernels(calls: list[_Call], result: Any) -> Kernel:
    """A view still shows its base, a constant keeps its value, and some results are never read."""
    changing, computing = _memory(_leaves(calls)) | _memory([call.written for call in calls]), []
    for call in calls:
        given = set() if call.op.overloadpacket in _READ_ONLY_A_SHAPE else _memory([call.args, call.kwargs])
        made = _memory(call.result)
        if call.written or (not made <= given and (given | made) & changing):
            computing.append(call)
            changing |= made
    read, kernels = _memory(result), list[Kernel]()
    for call in reversed(computing):
        if call.written or _memory(call.result) & read:
            # Detached, so that no kernel looks for gradients.
            kernels.insert(0, _bind(_Call(call.op, *tree_map_only(Tensor, Tensor.detach, call[1:])), read))
            read |= _memory([call.args, call.kwargs])

    def run() -> None:
        with torch.inference_mode(), np.errstate(all="ignore"):
            for kernel in kernels:
                kernel()

    return run


def _bind(call: _Call, read: set[int]) -> Kernel:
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
            with suppress(TypeError, RuntimeError, UserWarning), warnings.catch_warnings(action="error"):
                kernel()
                if torch.equal(out, compute()):
                    return kernel
        return lambda: out.copy_(compute())
    wanted = [(index, each) for index, each in enumerate(call.result) if _memory(each) & read]
    with suppress(TypeError):
        function(*call.args, **call.kwargs)
        compute = partial(function, *call.args, **call.kwargs)

    def copy_results() -> None:
        results = compute()
        for index, place in wanted:
            place.copy_(results[index])

    return copy_results


def _numpy_kernel(call: _Call) -> Kernel | None:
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
    if op in _PARTS:
        return partial(np.copyto, _PARTS[op](call.result, *args[2:]).numpy(), args[0])
    if op is aten.cat:
        return partial(np.concatenate, args[0], args[1] if args[1:] else 0, out)
    if call.op is aten.pow.Tensor_Scalar and args[1] in (1, 2):
        return applying(np.positive if args[1] == 1 else np.square, args[0])
    if op is aten.clamp and args[1] is None:
        return partial(np.minimum, args[0], args[2], out=out, dtype=out.dtype)
    return None


def _cuda_graph(run: Kernel, device: torch.device) -> Kernel:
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


def _fused(calls: list[_Call], result: Any) -> Kernel:
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    leaves, made = _leaves(calls), {id(each) for call in calls for each in _tensors(call.result)}
    outputs = [each for each in _tensors(result) if id(each) in made]

    def function(*tensors: Tensor) -> list[Tensor]:
        known = dict(zip(map(id, leaves), tensors, strict=False))
        for call in calls:
            args, kwargs = tree_map_only(Tensor, lambda each: known[id(each)], [call.args, call.kwargs])
            known.update(
                zip(map(id, _tensors(call.result)), _tensors(_fusible(call.op, args, kwargs)), strict=False)
            )
        for place, output in zip(tensors[len(leaves) :], outputs, strict=True):
            place.copy_(known[id(output)])
        return []

    tensors = [each.detach() for each in (*leaves, *outputs)]
    with torch.no_grad():
        # As torch.compile would, but without its guards, which cost as much as the kernels do.
        fused = _inductor.compile(make_fx(function)(*tensors), [*tensors], {"size_asserts": False})
    run = torch.no_grad()(partial(fused, *tensors))
    run()
    return run


def _fusible(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The compiler cannot see into torch's kernels for lists of tensors, so they are written out."""
    if op is aten._foreach_lerp_.List:
        for weights, goal, rate in zip(*args, strict=True):
            weights.lerp_(goal, rate)
    elif op.overloadpacket is aten._fused_adam_:
        parameters, gradients, means, squares, _, (step, *_) = args
        beta1, beta2 = kwargs["beta1"], kwargs["beta2"]
        step_size, correction = kwargs["lr"] / (1 - beta1**step), (1 - beta2**step).rsqrt()
        for weights, gradient, mean, square in zip(parameters, gradients, means, squares, strict=True):
            mean.lerp_(-gradient, 1 - beta1)  # our Adam maximises
            square.lerp_(gradient.square(), 1 - beta2)
            weights.sub_(step_size * mean / (square.sqrt() * correction + kwargs["eps"]))
    else:
        return op(*args, **kwargs)
    return None
