"""The run folder and its files. docs/runs.md describes them."""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock, Timeout

from mex_torch import migrate, storage
from mex_torch.agents import naming
from mex_torch.errors import MexError
from mex_torch.measure.regret import Measurement
from mex_torch.run.logs.episode_log import EpisodeLog
from mex_torch.run.logs.event_log import EventLog
from mex_torch.run.logs.figure_log import FigureLog
from mex_torch.run.logs.summary import SUMMARY_KEYS, Summary
from mex_torch.run.resume.checkpoints import Checkpoints
from mex_torch.settings import Settings, check_same_run, resolve
from mex_torch.settings.parsing import read_toml
from mex_torch.settings.retired import RETIRED, without_retired
from mex_torch.settings.text import file_name
from mex_torch.storage import State

CONFIG_FILE = "config.toml"
POLICY_FILE, BEST_POLICY_FILE = "policy.pt", "best_policy.pt"
_LOCK_FILE = ".lock"
_RUN_DEPTHS = ("*/", "*/*/*/")  # in a folder of runs, and in a sweep's

_Result = TypeVar("_Result")


class Score(NamedTuple):
    """The evaluation of the best policy."""

    step: int
    mean_return: float
    cut_short: int
    measured_by: list[Any]  # two scores can be compared if this is the same


class Rows(NamedTuple):
    """How many rows the CSV files had at a checkpoint."""

    episodes: int = 0
    evaluations: int = 0
    figures: int = 0


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._config = path / CONFIG_FILE
        self.checkpoints = Checkpoints(path)
        self.episodes = EpisodeLog(path / "episodes.csv", ("episode", "step", "return", "length"))
        self.regret = EpisodeLog(path / "regret.csv", ("episode", "step", *Measurement._fields))
        self.evaluations = EpisodeLog(path / "evaluations.csv", ("evaluation", "step", "return", "cut_short"))
        self.figures = FigureLog(path / "figures.csv")
        self._tables = self.episodes, self.regret, self.evaluations, self.figures
        self.events = EventLog(path)
        self._summary = path / "summary.json"
        self._policy = path / POLICY_FILE
        self._best_policy = path / BEST_POLICY_FILE
        self._put_off: dict[Path, tuple[Callable[[], None], str]] = {}  # how to write each, and why it failed

    @staticmethod
    def create(path: Path | None, settings: Settings) -> "RunFolder":
        """The folder at `path`, or a new one under runs/."""
        if path is not None:
            return RunFolder(make_folder(path, "--run-dir"))
        with _creating("--run-dir"):
            return RunFolder(_create_under_runs(settings))

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / _LOCK_FILE)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise MexError(
                f"{self.path} is in use by another run. Wait for it, or use another folder. "
                f"If that run has died, delete {lock.lock_file}."
            ) from None
        except OSError as error:
            raise MexError(f"Cannot write in {self.path}: {error.strerror}. Use another folder.") from error
        try:
            yield
        finally:
            lock.release()

    @property
    def is_started(self) -> bool:
        return self._config.exists()

    @property
    def holds_a_run(self) -> bool:
        """Unlike a project that has a config.toml of its own."""
        with suppress(OSError):
            return self.is_started and self._any_result() is not None
        return False

    def require_unused(self) -> None:
        if found := self._config if self._config.exists() else self._any_result():
            raise MexError(
                f"{self.path} already holds {found.name}. "
                "Continue that run with train --resume, or choose another folder."
            )

    def _any_result(self) -> Path | None:
        logs = self.episodes.path, self.regret.path, self._summary
        results = (self.checkpoints.path, *logs, self._policy, self._best_policy)
        return next((file for file in results if file.exists()), None)

    def read_settings(self) -> Settings:
        if self.path.is_file() and self.path.with_name(CONFIG_FILE).is_file():
            best = (
                " To evaluate or export its best policy, add --best."
                if self.path.name == BEST_POLICY_FILE
                else ""
            )
            raise MexError(f"{self.path} is a file. Give its run's folder, {self.path.parent}.{best}")
        if not self._config.is_file():
            inside = next(
                (each for depth in _RUN_DEPTHS for each in sorted(self.path.glob(depth + CONFIG_FILE))), None
            )
            hint = f" Give one of the runs in it, such as {inside.parent}." if inside else ""
            raise MexError(f"{self.path} is not a run folder: it has no {self._config.name}.{hint}")
        values = read_toml(self._config)
        if lacking := [name for name in ("agent", "env", "seed") if name not in values]:
            raise MexError(
                f"{self._config} does not set {lacking[0]}, as a run's does. Restore it from a copy."
            )
        return resolve(without_retired(values))

    def read_retired_settings(self) -> dict[str, Any]:
        return {name: value for name, value in read_toml(self._config).items() if name in RETIRED}

    def settings_to_resume(self, given: dict[str, Any]) -> Settings:
        stored = self.read_settings()
        settings = resolve(stored.model_dump() | given)
        check_same_run(stored, settings, "Drop that setting, or start a new run.")
        return settings

    def write_settings(self, settings: Settings) -> None:
        write = partial(_write_text, self._config, settings.to_toml())
        self._write_or_put_off(self._config, write) if self.is_started else write()

    def _write_or_put_off(
        self, path: Path, write: Callable[[], None], excuse: type[storage.Unwritten] = storage.InUse
    ) -> None:
        """For a file that the checkpoint can do without. `catch_up` tries again."""
        self._put_off.pop(path, None)
        try:
            write()
        except excuse as error:
            self._put_off[path] = write, error.reason

    def catch_up(self) -> None:
        """Puts on the disk whatever can now be written."""
        for log in (*self._tables, self.events):
            log.catch_up(durably=True)
        for path, (write, _) in list(self._put_off.items()):
            self._write_or_put_off(path, write)

    def failures(self) -> list[str]:
        """Why files are behind the run, if any are."""
        of_logs = [log.failure for log in (*self._tables, self.events) if log.failure]
        return of_logs + [reason for _, reason in self._put_off.values()]

    def read_checkpoint(self) -> State | None:
        """None if the run was stopped before its first checkpoint."""
        return self.checkpoints.read() if self._any_result() else None

    def use_checkpoint(self, function: Callable[[State], _Result]) -> _Result:
        """`function` of it. The run may be under way."""
        self.read_settings()
        if not self._any_result():
            raise MexError(f"{self.path} has no checkpoint yet.")
        with self.checkpoints.blaming():
            return self.checkpoints.use(function)

    def write_policy(self, policy: State) -> None:
        self._write_or_put_off(self._policy, partial(storage.write, self._policy, "policy", policy))

    def reading_policy(self) -> AbstractContextManager[State]:
        return reading_policy(self._policy)

    def reading_best_policy(self) -> AbstractContextManager[State]:
        return reading_policy(self._best_policy)

    def read_best_score(self) -> Score | None:
        """None if there is no best policy, or none that could be loaded."""
        with suppress(MexError), self.reading_best_policy() as state:
            return Score(**state["score"])
        return None

    def write_best_policy(self, policy: State, score: Score) -> None:
        state = policy | {"score": score._asdict()}
        self._write_or_put_off(self._best_policy, partial(storage.write, self._best_policy, "policy", state))

    def read_summary(self) -> Summary | None:
        """None if it is absent or damaged: it can be made again from the checkpoint."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, MexError):
            summary = migrate.summary(
                json.loads(self._summary.read_bytes()), self.read_settings().model_dump()
            )
            if summary.keys() >= SUMMARY_KEYS and isinstance(summary["task"], dict):
                return summary
        return None

    def write_summary(self, summary: Summary) -> None:
        """It vouches for the policies. Without it, resuming writes them again."""
        if self._put_off.keys().isdisjoint((self._policy, self._best_policy)):
            write = partial(_write_text, self._summary, json.dumps(summary, indent=2) + "\n")
            self._write_or_put_off(self._summary, write, excuse=storage.Unwritten)

    def saved_logs(self) -> State:
        """A checkpoint's entries, from which the logs can be restored."""
        return {
            "logs": {log.path.name: storage.bytes_as_tensor(bytes(log.text)) for log in self._tables},
            "unwritten_events": self.events.unwritten(),
        }

    def rewind_logs(self, rows: Rows, measured: bool, saved: State, and_until_step: int = -1) -> None:
        """Drops what a resumed run will log again, but for evaluations and figures up to that step."""
        for log in (self.episodes, self.regret) if measured else (self.episodes,):
            log.rewind(rows.episodes, _saved_copy(log, saved))
        for log, count in ((self.evaluations, rows.evaluations), (self.figures, rows.figures)):
            log.rewind(count, _saved_copy(log, saved), and_until_step)

    def start_over(self, settings: Settings) -> None:
        """Empty the logs, for a run that has no checkpoint to go on from."""
        with storage.writing(self._summary):
            self._summary.unlink(missing_ok=True)
        self.write_settings(settings)
        self.rewind_logs(Rows(), measured=False, saved={})
        self.catch_up()


def _write_text(path: Path, text: str) -> None:
    def attempt() -> None:
        with storage.replacing(path) as file:
            file.write(text.encode())

    storage.patiently(attempt)


def _saved_copy(log: EpisodeLog, saved: State) -> bytes:
    return saved[log.path.name].numpy().tobytes() if log.path.name in saved else b""


@contextmanager
def reading_policy(path: Path) -> Iterator[State]:
    state = migrate.read(path, "policy")
    with storage.blaming(path, "policy"):
        yield state


def make_folder(path: Path, flag: str) -> Path:
    with _creating(flag):
        path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def _creating(flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MexError(f"Cannot create {error.filename}: {error.strerror}. Set {flag}.") from error


def _create_under_runs(settings: Settings) -> Path:
    kind = file_name(f"{naming.task_name(settings)} {naming.method_name(settings)}")
    name = f"{kind}_seed{settings.seed}_{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    attempts = itertools.count(2)
    path = Path("runs", name)
    while True:
        try:
            path.mkdir()
            return path
        except FileExistsError:
            path = Path("runs", f"{name}_{next(attempts)}")
