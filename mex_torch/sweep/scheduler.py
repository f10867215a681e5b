"""Keeping the workers busy until every run has finished or failed."""

import signal
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mex_torch.envs.identity import TaskFiles, difference
from mex_torch.errors import MexError
from mex_torch.run.folder import RunFolder, make_folder
from mex_torch.run.logs.progress import Display
from mex_torch.run.logs.summary import Summary, is_final
from mex_torch.run.resume.interrupts import DeferredSignals
from mex_torch.settings import EVALUATION, resolve
from mex_torch.settings.text import printable
from mex_torch.sweep.cluster import RayPool
from mex_torch.sweep.plan import Combination, Given
from mex_torch.sweep.process import LOG_FILE, LocalPool, Status, Worker
from mex_torch.sweep.waiting import Queue, Runs

_ATTEMPTS = 3  # for a run whose worker dies. One that raises an error would only raise it again
_SECONDS_BETWEEN_POLLS = 0.1


class Failure(NamedTuple):
    """A run that could not be finished, and why."""

    reason: str
    log: Path | None


@dataclass
class Outcome:
    """How a sweep ended."""

    skipped: int = 0  # they had finished before
    finished: int = 0
    withheld: int = 0  # their method failed an easier task
    solved: list[bool] = field(default_factory=list)  # of all the finished runs that have a goal
    failed: dict[Path, Failure] = field(default_factory=dict)
    signal_number: int | None = None  # if one stopped the sweep


def sweep(
    planned: list[Combination], out: Path, stack: int, workers: int | None, ray: str | None, quiet: bool
) -> Outcome:
    """Up to `stack` seeds of a combination share a process."""
    outcome, queue, root = Outcome(), Queue(), out.absolute()
    for seeds, after in planned:
        runs = {root / each: given for each, given in seeds.items() if not _final_summary(root / each, given)}
        outcome.skipped += len(seeds) - len(runs)
        queue.add(runs, stack, [root / each for each in after])
    if queue:
        with closing(LocalPool() if ray is None else RayPool(ray)) as pool:
            make_folder(out, "--out")
            _Scheduler(queue, pool, workers, outcome, root).run(quiet)
    with_goals = (
        _final_summary(root / each, given)
        for seeds, _ in planned
        for each, given in seeds.items()
        if given["goal"] != "none"
    )
    outcome.solved = [bool(summary["solved"]) for summary in with_goals if summary]
    return outcome


def _final_summary(folder: Path, given: Given) -> Summary | None:
    """Of a finished run. A folder that cannot be read, or holds another run, is for its worker to report."""
    run = RunFolder(folder)
    with suppress(MexError):
        if summary := run.read_summary():
            # Where the sweep leaves evaluation to the default, any that the run has had will do.
            made = {
                name: summary[name]
                for name in EVALUATION
                if given[name] == "auto" and summary["eval_returns"]
            }
            settings = run.settings_to_resume(given | made)
            if is_final(summary, settings) and not difference(summary["task"], TaskFiles(settings).digests):
                return summary
    return None


class _Scheduler:
    """Keeps a pool's workers busy, and resumes the runs of those that die."""

    def __init__(
        self, queue: Queue, pool: LocalPool | RayPool, workers: int | None, outcome: Outcome, out: Path
    ) -> None:
        self._queue, self._pool, self._workers, self._outcome, self._out = queue, pool, workers, outcome, out
        settings = {folder: resolve(given) for folder, given in queue.runs.items()}
        self._most_steps = {folder: each.steps for folder, each in settings.items()}
        self._threads = max(each.threads for each in settings.values())
        self._steps = dict.fromkeys(settings, 0)
        self._trained = 0  # steps, by this sweep
        self._running: dict[Worker, Runs] = {}
        self._deaths = Counter[Path]()
        self._warnings: set[str] = set()

    def run(self, quiet: bool) -> None:
        with ExitStack() as stack:
            signals = stack.enter_context(DeferredSignals())
            self._display = stack.enter_context(closing(Display(0, sum(self._most_steps.values()), quiet)))
            stack.callback(self._kill_workers)
            begun = sum(RunFolder(folder).is_started for folder in self._most_steps)
            resumed = f", of which {begun:,} go on from before" if begun else ""
            self._display.say(f"Sweeping into {self._out}. Runs to do: {len(self._most_steps):,}{resumed}")
            try:
                while self._running or (self._queue and not signals.received):
                    self._stop_workers() if signals.received else self._start_workers()
                    time.sleep(_SECONDS_BETWEEN_POLLS)
                    for worker in list(self._running):
                        self._follow(worker, worker.status(), is_stopping=signals.received is not None)
                    self._show()
            except KeyboardInterrupt:  # a second signal
                signals.received = signals.received or signal.SIGINT
            self._outcome.signal_number = signals.received

    def _start_workers(self) -> None:
        while len(self._running) < (slots := self._workers or self._pool.slots(self._threads)):
            runs = self._queue.take(running=[folder for runs in self._running.values() for folder in runs])
            if runs is None:
                return
            if not self._queue.is_earned(runs):
                self._outcome.withheld += len(runs)
                self._steps |= {folder: self._most_steps[folder] for folder in runs}
                continue
            try:
                self._running[
                    self._pool.start(runs, min(slots, len(self._running) + 1 + len(self._queue)))
                ] = runs
            except MexError as error:
                for folder in runs:
                    self._fail(folder, str(error))

    def _stop_workers(self) -> None:
        for worker in self._running:
            worker.stop()

    def _kill_workers(self) -> None:
        for worker in self._running:
            worker.kill()

    def _follow(self, worker: Worker, status: Status, is_stopping: bool) -> None:
        for folder, news in status.runs.items():
            if news.step:  # a resumed run's first report includes what it did before
                self._trained += max(0, news.step - (self._steps[folder] or news.step))
                self._steps[folder] = news.step
        first = next(iter(self._running[worker]))
        for warning in status.runs[first].warnings:
            if warning not in self._warnings:
                self._warnings.add(warning)
                self._display.say(printable(f"{first.relative_to(self._out)}: {warning}"))
        if status.ending is None:
            return
        again, log = {}, first / LOG_FILE
        for folder, given in self._running.pop(worker).items():
            if status.runs[folder].finished:
                self._outcome.finished += 1
                self._steps[folder] = self._most_steps[folder]
            elif (error := status.runs[folder].error) is not None:
                self._fail(folder, error, log)
            elif not is_stopping:
                self._deaths[folder] += 1
                if self._deaths[folder] == _ATTEMPTS:
                    self._fail(folder, f"Its worker died {_ATTEMPTS} times. The last {status.ending}.", log)
                else:
                    self._display.say(
                        f"{folder.relative_to(self._out)}: its worker {status.ending}. Resuming."
                    )
                    again[folder] = given
        # The last attempt is made alone, in case it is another seed that kills the process.
        if any(self._deaths[folder] == _ATTEMPTS - 1 for folder in again):
            for folder in reversed(again):
                self._queue.put_first({folder: again[folder]})
        elif again:
            self._queue.put_first(again)

    def _fail(self, folder: Path, reason: str, log: Path | None = None) -> None:
        """A new reason is told at once, since it may doom the rest too."""
        reason = " ".join(reason.splitlines())
        is_new = all(reason != each.reason for each in self._outcome.failed.values())
        self._outcome.failed[folder] = Failure(reason, log)
        self._steps[folder] = self._most_steps[folder]
        self._display.say(
            printable(f"{folder.relative_to(self._out)} failed{f': {reason}' if is_new else '.'}")
        )

    def _show(self) -> None:
        outcome, running = self._outcome, len(self._running)
        failed = f"  {len(outcome.failed):,} failed" if outcome.failed else ""
        total = len(self._most_steps) - outcome.withheld
        counts = f"{outcome.finished:,}/{total:,} runs finished  {running:,} running{failed}"
        done, is_over = sum(self._steps.values()), not (self._running or self._queue)
        self._display.show(done, lambda: counts, force=is_over, untrained=done - self._trained)
