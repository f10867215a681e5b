"""`--compile`: a tape as one call, of fused code on the CPU and of a CUDA graph on a GPU."""

import warnings
from typing import Any

import torch
from torch import Tensor

from mex_torch.tape.kernels import Replay, by_kernels
from mex_torch.tape.products import PRODUCTS, product
from mex_torch.tape.recording import Call, Tape, tensors_in


def compiled(tape: Tape[Any]) -> Replay:
    """Both ways need a trial run, whose writes are undone."""
    leaves = [each.detach() for each in tape.leaves()]
    before = [each.clone() for each in leaves]
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's, about its own internals
            return _cuda_graph(tape) if leaves[0].is_cuda else _fused(tape, leaves)
    # What the compiler raises depends on what is missing.
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(f"--compile failed, so the run goes on without it. {reason}", stacklevel=1)
        return by_kernels(tape)
    finally:
        for leaf, value in zip(leaves, before, strict=True):
            leaf.copy_(value)


def _cuda_graph(tape: Tape[Any]) -> Replay:
    replay, graph = by_kernels(tape), torch.cuda.CUDAGraph()
    with torch.cuda.device(tape.leaves()[0].device):
        # Libraries set up their workspaces at the first call on a stream, which a capture forbids.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            replay()
        with torch.cuda.graph(graph, stream=stream):
            replay()
    vars(graph)["kernels"] = replay  # a graph does not keep the tensors that it uses alive
    return graph.replay


def _fused(tape: Tape[Any], leaves: list[Tensor]) -> Replay:
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    known = set(map(id, tape.leaves()))
    is_made = [id(each) not in known for each in tensors_in(tape.result)]
    places = [each.detach() for each, made in zip(tensors_in(tape.result), is_made, strict=True) if made]

    def function(*tensors: Tensor) -> list[Tensor]:
        results = tape.interpret(list(tensors[: len(leaves)]), _fusible)
        wanted = (each for each, made in zip(results, is_made, strict=True) if made)
        for place, result in zip(tensors[len(leaves) :], wanted, strict=True):
            place.copy_(result)
        return []

    tensors = [*leaves, *places]
    with torch.no_grad():
        # As torch.compile would, but without its guards, which cost as much as the kernels do.
        fused = _inductor.compile(make_fx(function)(*tensors), [*tensors], {"size_asserts": False})

    def replay() -> None:
        with torch.no_grad():
            fused(*tensors)

    replay()
    return replay


def _fusible(call: Call) -> Any:
    if call.op.overloadpacket is torch.ops.aten._fused_adam_:
        return _adam(*call.args, **call.kwargs)
    if call.op is torch.ops.aten._foreach_lerp_.List:
        for weights, goal, rate in zip(*call.args, strict=True):
            weights.lerp_(goal, rate)
        return None
    return product(*call.args) if call.op in PRODUCTS else call.op(*call.args, **call.kwargs)


def _adam(*lists: list[Tensor], lr: float, beta1: float, beta2: float, eps: float, **_: Any) -> None:
    """As `optimiser.Adam` calls it. The compiler cannot see into torch's own kernel."""
    parameters, gradients, means, squares, _unused, steps = lists
    step_size, correction = lr / (1 - beta1 ** steps[0]), (1 - beta2 ** steps[0]).rsqrt()
    for weights, gradient, mean, square in zip(parameters, gradients, means, squares, strict=True):
        mean.lerp_(-gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        weights.sub_(step_size * mean / (square.sqrt() * correction + eps))
