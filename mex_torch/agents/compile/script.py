"""Builds a trace with IREE's compiler. It runs as a script, so that no compiler enters the caller's process.

It reads a trace's source and the layouts of its memory. It writes source that calls some parts and returns
new values; those parts, each as source or as an IREE module; and where in the memory the values belong.
"""

import gc
import operator
import os
import pickle
import re
import sys
from collections.abc import Collection
from functools import reduce
from itertools import accumulate, groupby
from typing import Any

import torch
from iree.compiler import CompilerToolError, compile_str
from iree.compiler.extras.fx_importer import FxImporter
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module
from torch.nn.functional import pad

aten = torch.ops.aten

_FLAGS = (
    "--iree-opt-level=O3",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-disable-distribution",  # among threads
    "--iree-llvmcpu-stack-allocation-limit=262144",
    "--iree-llvmcpu-loop-vectorization",
    "--iree-llvmcpu-slp-vectorization",
    "--iree-llvmcpu-loop-unrolling",
    "--iree-dispatch-creation-fuse-multi-use=false",  # kernels with several results were no faster
    "--iree-global-opt-propagate-transposes=false",  # a transpose fused into a product slows it
    "--iree-input-demote-f64-to-f32=false",
    # These only shorten the build.
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-llvmcpu-link-ukernel-bitcode=false",
    "--iree-opt-const-eval=false",
    "--verify=false",
)
_LARGEST_CONVOLUTION = 2**23  # products. oneDNN's are faster, but slow to start
_SHORTEST_PART = 20  # operators. Fewer would not repay a call


def build(source: str, layouts: list[Any]) -> tuple[str, dict[str, Any], list[int]]:
    """LSTMs and large convolutions are left to torch, and so is any operator that IREE refuses."""
    graph, changed = _functional(source, layouts)
    convolutions = graph.graph.find_nodes(op="call_function", target=aten.convolution.default)
    for_torch = {"mkldnn_rnn_layer"}
    if any(_products(node) > _LARGEST_CONVOLUTION for node in convolutions):
        for_torch.add("convolution")
    elif convolutions:
        graph = _by_patches(graph, layouts)
    while True:
        outer = split_module(graph, graph, _partition(graph, for_torch).__getitem__, keep_original_order=True)
        memory = outer.graph.find_nodes(op="placeholder")
        calls = outer.graph.find_nodes(op="call_module")
        try:
            return outer.code, {call.target: _part(outer, call, memory) for call in calls}, changed
        except CompilerToolError as error:
            refused = re.search(r"torch\.(?:aten|prims)\.(\w+)", str(error))
            if not refused or refused[1] in for_torch:
                sys.exit("IREE says: " + str(error).partition("error: ")[2].partition("\n")[0][:200])
            for_torch.add(refused[1])


def _products(convolution: fx.Node) -> int:
    return int(convolution.meta["val"].numel() * convolution.all_input_nodes[1].meta["val"][0].numel())


def _functional(source: str, layouts: list[Any]) -> tuple[fx.GraphModule, list[int]]:
    """In torch's core operators. It returns the new value of each argument that the source changes."""
    names: dict[str, Any] = {}
    exec(source, names)
    table: Any = torch.export.default_decompositions().materialize()
    del table[aten.threshold_backward.default]
    table[aten.squeeze.dims] = lambda x, axes: x.reshape(x.amax(axes).shape)  # IREE lacks these three
    table[torch.ops.prims.copy_strided.default] = lambda x, strides: x.contiguous().clone()
    table[aten.empty_permuted.default] = lambda shape, order, **options: torch.zeros(shape, **options)
    table[aten.cat.default] = _cat_by_padding
    pure = torch.func.functionalize(lambda *memory: names["forward"](None, *memory))
    graph = make_fx(pure, table, tracing_mode="fake")(*_examples(layouts))
    memory, copies = (
        graph.graph.find_nodes(op="placeholder"),
        [*graph.graph.find_nodes(op="call_function", target=aten.copy_.default)],
    )
    graph.graph.output_node().args = (tuple(copy.args[1] for copy in copies),)
    changed = [memory.index(copy.args[0]) for copy in copies]
    for copy in copies:
        graph.graph.erase_node(copy)
    graph.graph.eliminate_dead_code()
    return graph, changed


def _cat_by_padding(tensors: list[Tensor], axis: int = 0) -> Any:
    """IREE 3.14 may give two concatenations that begin alike the same memory."""
    if tensors[0].ndim == 1 or tensors[0].dtype != torch.float32:
        return NotImplemented
    ends = [*accumulate(each.shape[axis] for each in tensors)]
    later_axes = [0, 0] * (tensors[0].ndim - 1 - axis % tensors[0].ndim)
    pairs = zip(tensors, ends, strict=True)
    padded = (pad(each, [*later_axes, end - each.shape[axis], ends[-1] - end]) for each, end in pairs)
    return reduce(torch.add, padded)


def _by_patches(graph: fx.GraphModule, layouts: list[Any]) -> fx.GraphModule:
    """With matrix products in place of convolutions, which IREE does much more slowly."""
    for view in graph.graph.find_nodes(op="call_function", target=aten.view.default):
        view.target = aten.reshape.default  # since the maps now have their channels last
    graph.recompile()
    table: Any = {aten.convolution.default: _convolve, aten.convolution_backward.default: _kernel_gradient}
    return make_fx(graph, table, tracing_mode="fake")(*_examples(layouts))


def _patches(maps: Tensor, kernel: Tensor, stride: list[int], padding: list[int], *options: Any) -> Any:
    """What a plain 2-D convolution reads at each place, as a row. Of any other convolution, None."""
    if options != ([1, 1], False, [0, 0], 1) or not len(stride) == len(padding) == 2:
        return None
    padded = pad(maps.permute(0, 2, 3, 1), [0, 0, padding[1], padding[1], padding[0], padding[0]])
    windows = padded.unfold(1, kernel.shape[2], stride[0]).unfold(2, kernel.shape[3], stride[1])
    return windows.permute(0, 1, 2, 4, 5, 3).flatten(3)


def _convolve(maps: Tensor, kernel: Tensor, bias: Tensor | None, *options: Any) -> Any:
    if (patches := _patches(maps, kernel, *options)) is None:
        return NotImplemented
    sums = patches @ kernel.permute(2, 3, 1, 0).flatten(0, 2)
    return (sums if bias is None else sums + bias).permute(0, 3, 1, 2)


def _kernel_gradient(gradient: Tensor, maps: Tensor, kernel: Tensor, _: Any, *options: Any) -> Any:
    """The gradients of the kernel and the bias. A layer whose input needs one too is left as it is."""
    *options_of_convolution, (for_input, _, for_bias) = options
    if for_input or (patches := _patches(maps, kernel, *options_of_convolution)) is None:
        return NotImplemented
    outputs, inputs, rows, columns = kernel.shape
    flat = gradient.permute(0, 2, 3, 1).flatten(0, 2)
    of_kernel = (patches.flatten(0, 2).T @ flat).view(rows, columns, inputs, outputs).permute(3, 2, 0, 1)
    return None, of_kernel, flat.sum(0) if for_bias else None


def _partition(graph: fx.GraphModule, for_torch: Collection[str]) -> dict[fx.Node, int]:
    """Numbers the stretches of operators. Those that stay in torch are odd."""

    def is_named(node: fx.Node) -> bool:
        return node.op == "call_function" and any(name in str(node.target) for name in for_torch)

    def stays(node: fx.Node) -> bool:
        """So do the items of a tuple, and feature maps, which IREE would take in another layout."""
        near = node, *node.all_input_nodes
        has_maps = has_convolutions and any(getattr(each.meta.get("val"), "ndim", 0) == 4 for each in near)
        is_item = node.target is operator.getitem and is_named(near[1])
        return has_maps or is_named(node) or is_item

    nodes = [node for node in graph.graph.nodes if node.op == "call_function"]
    has_convolutions = "convolution" in for_torch
    stretches = [(key, [*stretch]) for key, stretch in groupby(nodes, stays)]
    is_whole = len(stretches) == 1
    in_torch = {
        node: key or not (is_whole or len(stretch) >= _SHORTEST_PART)
        for key, stretch in stretches
        for node in stretch
    }
    merged = enumerate(groupby(nodes, in_torch.__getitem__))
    return {node: 2 * index + key for index, (key, stretch) in merged for node in stretch}


def _part(outer: fx.GraphModule, call: fx.Node, memory: list[Any]) -> Any:
    graph = getattr(outer, str(call.target))
    if int(str(call.target).removeprefix("submod_")) % 2:
        # What IREE gives is contiguous, so torch may have to copy where it once made a view.
        return graph.code.replace("aten.view.", "aten.reshape.")
    arguments, results = (
        [([*node.meta["val"].shape], node.meta["val"].dtype) for node in nodes]
        for nodes in (graph.graph.find_nodes(op="placeholder"), graph.graph.output_node().all_input_nodes)
    )

    class IntoResults(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> tuple[()]:
            values = graph.forward(*tensors[: len(arguments)])
            for place, value in zip(
                tensors[len(arguments) :], [values] if len(results) == 1 else values, strict=True
            ):
                place.copy_(value)
            return ()

    importer = FxImporter()
    importer.import_program(
        torch.export.export(IntoResults(), _examples(arguments + results)).run_decompositions({})
    )
    code = compile_str(
        str(importer.module), target_backends=["llvm-cpu"], input_type="torch", extra_args=_FLAGS
    )
    pairs = zip(call.args, arguments, strict=True)
    return code, [memory.index(node) if node in memory else layout for node, layout in pairs], results


def _examples(layouts: list[Any]) -> tuple[Tensor, ...]:
    return tuple(torch.empty(shape, dtype=dtype) for shape, dtype in layouts)


if __name__ == "__main__":
    gc.disable()  # collecting, and tidying up at the end, would take a quarter of the time
    sys.stdout.buffer.write(pickle.dumps(build(*pickle.load(sys.stdin.buffer))))
    sys.stdout.flush()
    os._exit(0)
