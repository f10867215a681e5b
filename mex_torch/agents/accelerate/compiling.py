"""Building recorded kernels with the machine's C compiler, and caching what it makes."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import zlib
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from mex_torch.agents.accelerate.loops import CFunction
from mex_torch.agents.accelerate.recording import Call
from mex_torch.agents.accelerate.replaying import Kernel, in_turn
from mex_torch.agents.accelerate.reuse import shared_addresses
from mex_torch.agents.accelerate.translating import translate

# Sums may be reordered, so that they use vector instructions. Infinities and NaN keep their meaning.
_FLAGS = "-O3 -march=native -fno-math-errno -fassociative-math -fno-signed-zeros -fno-trapping-math -fPIC"
_HEADER = Path(__file__).with_name("kernels.h")


class CompilerError(Exception):
    """The compiler is missing, or has failed."""


def has_compiler() -> bool:
    with suppress(CompilerError):
        return bool(_target(_command()))
    return False


def compiled(calls: list[Call], kernels: list[Kernel], result: Any) -> Kernel:
    """Each stretch of `calls` that translates becomes one C function. The rest keep their `kernels`."""
    names: dict[str, str] = {}  # by definition, so that kernels with the same shapes share one
    entries, steps, tensors = list[str](), list[Kernel | str](), list[Tensor]()

    def statement(function: CFunction) -> str:
        name = names.setdefault(function.definition, f"kernel{len(names)}")
        addresses = [f"p[{len(tensors) + at}]" for at in range(len(function.tensors))]
        tensors.extend(function.tensors)
        return f"{name}({', '.join(addresses)});"

    translations = [*map(translate, calls)]
    for in_c, stretch in groupby(zip(translations, kernels, strict=True), lambda pair: pair[0] is not None):
        if in_c:
            body = "\n".join(statement(each) for functions, _ in stretch for each in functions or ())
            steps.append(name := f"stretch{len(entries)}")
            entries.append(f"void {name}(void **p) {{\nBEGIN;\n{body}\nEND;\n}}")
        else:
            steps.extend(kernel for _, kernel in stretch)
    definitions = (f"KERNEL {name}{definition}" for definition, name in names.items())
    library = _library("\n".join([_HEADER.read_text(encoding="utf-8"), *definitions, *entries]))
    left_to_torch = [call for call, functions in zip(calls, translations, strict=True) if functions is None]
    moved = shared_addresses(calls, kept=[result, left_to_torch])
    pointers = (ctypes.c_void_p * len(tensors))(*(_address(each, moved) for each in tensors))
    bound = [partial(library[step], pointers) if isinstance(step, str) else step for step in steps]
    run = bound[0] if steps == ["stretch0"] else in_turn(bound)
    vars(run)["tensors"] = tensors, calls  # the pointers do not keep them alive
    return run


def _address(tensor: Tensor, moved: dict[int, int]) -> int:
    memory = tensor.untyped_storage().data_ptr()
    return tensor.data_ptr() + moved.get(memory, memory) - memory


def _command() -> tuple[str, ...]:
    words = [named := os.environ.get("CC") or os.environ.get("CXX") or "cc"]
    if not shutil.which(named):
        with suppress(ValueError):  # a path with an apostrophe
            words = shlex.split(named)
    return (*words, *_FLAGS.split(), "-x", "c", "-")


def _run(command: tuple[str, ...], source: str) -> str:
    try:
        # In its own session, so that a Ctrl-C waits for it like any other part of a step.
        result = subprocess.run(
            command,
            input=source,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise CompilerError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode:
        raise CompilerError(result.stderr.strip() or f"{command[0]} failed")
    return result.stdout


@cache
def _target(command: tuple[str, ...]) -> str:
    """The compiler's macros, which name its version and this processor's instructions."""
    return _run((*command, "-E", "-dM"), "#include <math.h>")


def _cached_name(key: str, library: Path) -> str:
    return f"{key}-{zlib.crc32(library.read_bytes()):08x}.so"


def _library(source: str) -> ctypes.CDLL:
    command = _command()
    key = hashlib.sha256(repr([command, sorted(_target(command).splitlines()), source]).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mex-torch")
    with suppress(OSError):
        for path in folder.glob(f"{key}-*.so"):
            if path.name == _cached_name(key, path):  # loading a truncated one would kill the process
                return ctypes.CDLL(str(path))
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder if os.access(folder, os.W_OK) else None) as scratch:
            path = Path(scratch, f"{key}.so")
            _run((*command, "-shared", "-o", str(path), "-lm"), source)
            library = ctypes.CDLL(str(path))
            with suppress(OSError), path.open("rb") as file:  # with a read-only home, it is built each time
                os.fsync(file.fileno())
                path.replace(folder / _cached_name(key, path))
            return library
    except OSError as error:
        raise CompilerError(str(error)) from error
