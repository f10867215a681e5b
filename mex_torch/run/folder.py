"""The run folder and its files. docs/runs.md describes them."""

import csv
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from mex_torch import naming, storage
from mex_torch.errors import MexError
from mex_torch.measure.regret import Measurement
from mex_torch.parsing import read_toml
from mex_torch.policy import POLICY_FILE, Policy
from mex_torch.run import event_log
from mex_torch.run.summary import Summary
from mex_torch.settings import Settings, check_same_run, resolve

BEST_POLICY_FILE = "best_policy.pt"
_LOCK_FILE = ".lock"
_EPISODE_COLUMNS = ("episode", "step", "return", "length")
_REGRET_COLUMNS = ("episode", "step", *Measurement._fields)


class Score(NamedTuple):
    step: int
    mean_return: float


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._config = path / "config.toml"
        self._checkpoint = path / "checkpoint.pt"
        self._episodes = path / "episodes.csv"
        self._regret = path / "regret.csv"
        self._summary = path / "summary.json"
        self._policy = path / POLICY_FILE
        self._best_policy = path / BEST_POLICY_FILE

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
                f"{self.path} is in use by another run. Wait for it, or use another folder."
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

    def require_unused(self) -> None:
        if found := self._config if self._config.exists() else self._any_result():
            raise MexError(
                f"{self.path} already holds {found.name}. "
                "Continue that run with train --resume, or choose another folder."
            )

    def _any_result(self) -> Path | None:
        logs = self._episodes, self._regret, self._summary
        results = (self._checkpoint, *logs, self._policy, self._best_policy)
        return next((file for file in results if file.exists()), None)

    def read_settings(self) -> Settings:
        if not self._config.is_file():
            inside = min(self.path.glob(f"*/{self._config.name}"), default=None)
            hint = f" Give one of the runs in it, such as {inside.parent}." if inside else ""
            raise MexError(f"{self.path} is not a run folder: it has no {self._config.name}.{hint}")
        return resolve(read_toml(self._config))

    def settings_to_resume(self, given: dict[str, Any]) -> Settings:
        stored = self.read_settings()
        settings = resolve(stored.model_dump() | given)
        check_same_run(stored, settings, "Drop that setting, or start a new run.")
        return settings

    def write_settings(self, settings: Settings) -> None:
        with storage.replacing(self._config) as file:
            file.write(settings.to_toml().encode())

    def read_checkpoint(self, load: Callable[[storage.State], None]) -> None:
        """Does nothing if the run was stopped before its first checkpoint."""
        if self._any_result():
            with storage.reading(self._checkpoint, "checkpoint") as state:
                load(state)

    def write_checkpoint(self, state: storage.State, policy: Policy) -> None:
        for log in filter(Path.exists, (self._episodes, self._regret)):
            with storage.writing(log), log.open("ab") as file:
                storage.sync(file)
        storage.write(self._checkpoint, "checkpoint", state)
        storage.write(self._policy, "policy", policy.state_dict())

    def read_best_score(self) -> Score | None:
        """None if there is no best policy, or none that could be loaded."""
        with suppress(MexError), storage.reading(self._best_policy, "policy") as state:
            return Score(**state["score"])
        return None

    def write_best_policy(self, policy: Policy, score: Score) -> None:
        storage.write(self._best_policy, "policy", policy.state_dict() | {"score": score._asdict()})

    def read_summary(self) -> Summary | None:
        """None if it is absent or damaged: it can be made again from the checkpoint."""
        with suppress(OSError, ValueError, RecursionError):
            summary = json.loads(self._summary.read_bytes())
            if isinstance(summary, dict) and summary.keys() >= {"steps", "eval_returns", "eval_cut_short"}:
                return summary
        return None

    def write_summary(self, summary: Summary) -> None:
        with storage.replacing(self._summary) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")

    def read_episodes(self, *columns: str, measured: bool = False) -> np.ndarray:
        """[episodes, columns], from episodes.csv or regret.csv."""
        path = self._regret if measured else self._episodes
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                rows = [[float(row[name]) for name in columns] for row in csv.DictReader(file)]
        except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
            raise MexError(f"{path} is missing or damaged.") from error
        return np.array(rows).reshape(-1, len(columns))

    def keep_episodes(self, count: int, measured: bool) -> None:
        """Drop the rows after the first `count`, which a resumed run is about to play again."""
        _keep_rows(self._episodes, _EPISODE_COLUMNS, count)
        if measured:
            _keep_rows(self._regret, _REGRET_COLUMNS, count)

    def start_over(self, settings: Settings) -> None:
        """Empty the logs, for a run that has no checkpoint to go on from."""
        with storage.writing(self._summary):
            self._summary.unlink(missing_ok=True)
        self.write_settings(settings)
        event_log.cut_back(self.path, {})
        self.keep_episodes(0, measured=False)

    def append_episode(self, number: int, step: int, total_reward: float, length: int) -> None:
        _append_row(self._episodes, (number, step, total_reward, length))

    def append_regret(self, number: int, step: int, measured: Measurement) -> None:
        _append_row(self._regret, (number, step, *measured))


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


def _row(cells: Iterable[object]) -> bytes:
    return ",".join(map(str, cells)).encode() + b"\n"


def _keep_rows(path: Path, columns: Iterable[str], count: int) -> None:
    rows = path.read_bytes().splitlines(keepends=True)[1:] if path.exists() else []
    with storage.replacing(path) as file:
        file.writelines([_row(columns), *rows[:count]])


def _append_row(path: Path, cells: Iterable[object]) -> None:
    with storage.writing(path), path.open("ab") as file:
        file.write(_row(cells))


def _create_under_runs(settings: Settings) -> Path:
    kind = naming.file_name(f"{naming.task_name(settings)} {naming.method_name(settings)}")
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
