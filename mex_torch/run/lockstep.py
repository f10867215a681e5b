"""Several runs in one process, a step at a time, so that their agents can be stacked."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch

from mex_torch.agents.stack import Stack
from mex_torch.run.folder import RunFolder
from mex_torch.run.interrupts import DeferredSignals, Interrupted
from mex_torch.run.loop import Loop, Pause
from mex_torch.run.training import open_run, torch_threads
from mex_torch.settings import resolve

Ending = Exception | Interrupted | None

_STEPS_BETWEEN_REPORTS = 50


def train_together(
    runs: dict[Path, dict[str, Any]],
    on_step: Callable[[Path, int], None],
    on_end: Callable[[Path, Ending], None],
) -> None:
    """Start or resume each folder's run, with settings that differ only in the seed.

    A run that fails is reported to `on_end`, and the others go on.
    """
    signals, stack = DeferredSignals(), Stack()
    generators = {path: _pauses(path, given, signals) for path, given in runs.items()}
    waiting: dict[Path, tuple[Loop, Pause]] = {}

    def advance(path: Path) -> None:
        try:
            waiting[path] = next(generators[path])
        except (Exception, Interrupted) as error:
            waiting.pop(path, None)
            on_end(path, None if isinstance(error, StopIteration) else error)

    shared = resolve(next(iter(runs.values())))
    with torch_threads(shared.threads), ExitStack() as resources:
        if shared.device.startswith("cuda:") and torch.cuda.is_available():
            # Stacking moves tensors through DLPack, which works only on the current device.
            with suppress(RuntimeError):  # each run reports a device that does not exist
                resources.enter_context(torch.cuda.device(shared.device))
        for path, generator in generators.items():
            resources.enter_context(closing(generator))
            advance(path)
        while waiting:
            # Those behind go first, as after a kill that fell between their checkpoints.
            steps, pause = moment = min((loop.steps, pause) for loop, pause in waiting.values())
            due = {path: loop for path, (loop, at) in waiting.items() if (loop.steps, at) == moment}
            if len(runs) > 1 and pause is Pause.BEFORE_ACTING:
                stack.act(
                    (loop.agent, loop.player.observation, loop.player.forbidden) for loop in due.values()
                )
            elif len(runs) > 1:
                stack.learn([loop.agent for loop in due.values()])
            signals.is_muted = len(due) > 1 and not signals.received
            for path in due:
                if pause is Pause.BEFORE_LEARNING and steps % _STEPS_BETWEEN_REPORTS == 0:
                    on_step(path, steps)
                advance(path)


def _pauses(
    path: Path, given: dict[str, Any], signals: DeferredSignals
) -> Generator[tuple[Loop, Pause], None, None]:
    folder = RunFolder(path)
    settings = folder.settings_to_resume(given) if folder.is_started else resolve(given)
    with ExitStack() as resources:
        place = folder if folder.is_started else path
        runner = open_run(settings.env, settings, place, [], signals, resources, given)
        for pause in resources.enter_context(closing(runner.run(quiet=True))):
            yield runner.loop, pause
