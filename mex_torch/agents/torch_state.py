"""Giving a learner the modes and threads that it needs, whatever the caller has set torch to."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from mex_torch import process
from mex_torch.errors import MexError
from mex_torch.settings import Settings

_UNCHANGED = nullcontext()
_CUDNN = process.Loans()
_counts_before: dict[int, int] = {}  # by each thread that is inside `torch_threads`


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    # What torch raises depends on the backend, and on how torch was built.
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise MexError(f"Device {device!r} is not available ({reason}). Use --device cpu.") from error


def require_float32() -> None:
    """The default dtype is the whole process's, so changing it would change the caller's own tensors."""
    if (dtype := torch.get_default_dtype()) is not torch.float32:
        raise MexError(
            f"torch's default dtype is {dtype}, and an agent needs torch.float32. Call "
            "torch.set_default_dtype(torch.float32) first, and give your own tensors their dtype by name."
        )


def plain_modes() -> AbstractContextManager[None]:
    """Gradients on, no autocast and no default device. These are the calling thread's own."""
    is_plain = torch.is_grad_enabled() and not (
        torch.is_inference_mode_enabled()
        or torch.is_autocast_enabled("cpu")
        or torch.is_autocast_enabled("cuda")
        or torch.overrides.has_torch_function((None,))  # a default device is such a mode
    )
    return _UNCHANGED if is_plain else _changing_modes()


@contextmanager
def _changing_modes() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as modes:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            modes.enter_context(torch.device("cpu"))
        yield


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    thread = threading.get_ident()
    with process.LOCK:
        before = now = torch.get_num_threads()
        if is_outermost := thread not in _counts_before:
            # A new thread starts with the count that was set last, which may be another agent's.
            before = _counts_before[thread] = next(iter(_counts_before.values()), now)
        if now != count:
            torch.set_num_threads(count)
    try:
        yield
    finally:
        with process.LOCK:
            if is_outermost:
                del _counts_before[thread]
            if before != count:
                torch.set_num_threads(before)


def torch_for(settings: Settings) -> AbstractContextManager[None]:
    """It is entered twice a step, so within itself it does little."""
    require_float32()
    is_inside = threading.get_ident() in _counts_before and torch.get_num_threads() == settings.threads
    return plain_modes() if is_inside and settings.device == "cpu" else _all_for(settings)


@contextmanager
def _all_for(settings: Settings) -> Iterator[None]:
    cudnn = _CUDNN.during(_deterministic_cudnn) if settings.device.startswith("cuda") else _UNCHANGED
    with plain_modes(), torch_threads(settings.threads), cudnn:
        yield


def _deterministic_cudnn() -> process.Undo:
    """Or a run on images would not resume exactly."""
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    return lambda: setattr(torch.backends.cudnn, "deterministic", before)
