"""Running a trace through IREE (iree.dev), and caching what `script.py` builds from it."""

import hashlib
import os
import pickle
import subprocess
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mex_torch.agents.compile.tracing import IMPORTS, Trace

_SCRIPT = Path(__file__).with_name("script.py")
ANNOUNCER = ContextVar[Callable[[str], None] | None]("ANNOUNCER", default=None)  # tells of a build


class CompilerError(Exception):
    """The build has failed."""


def compiled(trace: Trace) -> Callable[[], object]:
    """What runs it again, on the same memory."""
    source, memory = trace.source, trace.arguments
    outer, built, changed = _cached(pickle.dumps((source, [([*each.shape], each.dtype) for each in memory])))
    parts = {
        name: partial(_function(part), None) if isinstance(part, str) else _Module(memory, *part)
        for name, part in built.items()
    }
    forward = partial(_function(outer), SimpleNamespace(**parts), *memory)
    places = [memory[index].numpy() for index in changed]

    def run() -> None:
        for place, value in zip(places, forward(), strict=True):
            place[...] = value.numpy()

    module, *others = parts.values()
    if others or not isinstance(module, _Module):
        return run
    # One module leaves its results in the same tensors every time.
    invoke, pairs = module.invoke, [*zip(places, map(Tensor.numpy, forward()), strict=True)]

    def run_directly() -> None:
        invoke()
        for place, value in pairs:
            place[...] = value

    return run_directly


def _function(source: str) -> Any:
    names: dict[str, Any] = {}
    exec(IMPORTS + source, names)
    return names["forward"]


def _cached(request: bytes) -> Any:
    from iree.runtime import version

    setup = sorted(torch.cpu.get_capabilities().items()), torch.__version__, version.VERSION
    key = hashlib.sha256(repr(setup).encode() + _SCRIPT.read_bytes() + request).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mex-torch", key)
    with suppress(OSError, zlib.error):  # zlib has a checksum, so a damaged file is built again
        return pickle.loads(zlib.decompress(path.read_bytes()))
    if say := ANNOUNCER.get():
        say("Compiling. That takes some seconds, and is kept for later runs with these settings.")
    # In its own session, so that a Ctrl-C waits for it like any other part of a step.
    build = subprocess.run(
        [sys.executable, "-P", _SCRIPT], input=request, capture_output=True, start_new_session=True
    )
    if build.returncode:
        lines = build.stderr.decode(errors="replace").strip().splitlines()
        raise CompilerError(lines[-1] if lines else f"the build ended with code {build.returncode}")
    built = pickle.loads(build.stdout)
    with suppress(OSError):  # with a read-only home, it is built each time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(zlib.compress(build.stdout))
    return built


class _Module:
    """IREE works on torch's own tensors. An argument that is not in `memory` is copied to a fixed place."""

    def __init__(self, memory: list[Tensor], code: bytes, arguments: list[Any], results: list[Any]) -> None:
        from iree import runtime
        from iree.runtime._binding import disable_leak_checker

        disable_leak_checker()  # or the process would print a long report as it ends

        def place(layout: Any) -> Tensor:
            return memory[layout] if isinstance(layout, int) else torch.zeros(layout[0], dtype=layout[1])

        self._arguments, self._results = [*map(place, arguments)], [*map(place, results)]
        config, views = runtime.Config("local-sync"), runtime.VmVariantList(len(arguments + results))
        for each in self._arguments + self._results:
            capsule, access = each.__dlpack__(), int(runtime.MemoryAccess.ALL)
            views.push_ref(config.device.from_dlpack_capsule(capsule, memory_access=access))
        module = runtime.VmModule.copy_buffer(config.vm_instance, code)
        context = runtime.VmContext(config.vm_instance, [*config.default_vm_modules, module])
        self.invoke = partial(context.invoke, module.lookup_function("main"), views, runtime.VmVariantList(0))

    def __call__(self, *arguments: Tensor) -> Any:
        for place, argument in zip(self._arguments, arguments, strict=True):
            if place is not argument:
                place.copy_(argument)
        self.invoke()
        return self._results[0] if len(self._results) == 1 else self._results
