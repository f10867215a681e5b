"""Logs that cannot be written, or even read, as when Excel has them open on Windows."""

import errno
from functools import partial
from pathlib import Path

import pytest
from helpers import assert_same_story, resume
from tasks import Faulty, Walk

import mex_torch
from mex_torch import storage
from mex_torch.report.results import collect

TASK = {"steps": 60, "eval_every": 20, "checkpoint_every": 25, "eval_episodes": 1, "hidden": [4]}
LOGS = ("*.csv", "events.*", "summary.json")

pytestmark = pytest.mark.filterwarnings("ignore:(Could not write|Cannot read)")


def scored():
    return Faulty(Walk(), 0, lambda *result: (*result[:4], {"is_success": result[1] / 7, "Speed": 0.5}))


def log_late(event):
    if event.step > 30:
        event.log("late", event.step / 8)


class Lock:
    """While `is_on`, it refuses those modes of opening a log, and replacing or removing one."""

    def __init__(self, monkeypatch, modes):
        self.is_on, opening, replace, unlink = False, Path.open, Path.replace, Path.unlink

        def checked(path, is_refused=True):
            if self.is_on and is_refused and any(map(path.match, LOGS)):
                raise PermissionError(errno.EACCES, "Permission denied")
            return path

        monkeypatch.setattr(
            Path, "open", lambda path, mode="r", **k: opening(checked(path, mode[0] in modes), mode, **k)
        )
        monkeypatch.setattr(Path, "replace", lambda path, to: replace(path, checked(to)))
        monkeypatch.setattr(Path, "unlink", lambda path, **k: unlink(checked(path), **k))
        monkeypatch.setattr(storage, "_PAUSES", ())

    def during(self, steps):
        return [lambda event: setattr(self, "is_on", event.step in steps), log_late]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return mex_torch.train(env=scored, run_dir=folder, callbacks=log_late, quiet=True, **TASK).run_dir


def assert_same_logs(folder, clean):
    assert_same_story(folder, clean)
    assert (folder / "figures.csv").read_bytes() == (clean / "figures.csv").read_bytes()


@pytest.mark.parametrize("modes", ["axw", "axwr"])
def test_logs_that_are_locked_for_a_while_catch_up(train, monkeypatch, clean, modes):
    assert_same_logs(
        train(scored, callbacks=Lock(monkeypatch, modes).during(range(5, 55)), **TASK).run_dir, clean
    )


@pytest.mark.parametrize("locked", [LOGS, LOGS[:2]])
def test_logs_that_are_locked_to_the_end_are_restored_by_resuming(train, monkeypatch, clean, locked):
    monkeypatch.setitem(globals(), "LOGS", locked)
    lock = Lock(monkeypatch, "axwr")
    with pytest.warns(UserWarning, match=r"episodes\.csv: Permission denied.*--resume"):
        run = train(scored, callbacks=lock.during(range(5, 99)), **TASK)
    assert run.summary["steps"] == 60
    resume(run.run_dir, env=scored)  # still locked
    lock.is_on = False
    for _ in range(2):
        assert_same_logs(resume(run.run_dir, env=scored).run_dir, clean)


def test_a_run_resumes_while_its_logs_are_locked(train, monkeypatch, tmp_path, clean):
    def die(event):
        if event.step == 45:
            monkeypatch.setattr("mex_torch.run.runner.Runner._save_if_whole", lambda self: None)
            raise SystemExit

    with pytest.raises(SystemExit):
        train(scored, run_dir=tmp_path, callbacks=[log_late, die], **TASK)
    lock = Lock(monkeypatch, "axwr")
    lock.is_on = True
    assert_same_logs(resume(tmp_path, env=scored, callbacks=lock.during(range(55))).run_dir, clean)


def test_writes_that_stop_half_way_and_syncs_that_fail_lose_no_row(train, monkeypatch, clean):
    opening, calls = Path.open, iter(range(10**6))

    class Tearing:
        def __init__(self, file):
            self.file, self.tell, self.truncate, self.flush = file, file.tell, file.truncate, file.flush

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def write(self, data):
            is_torn = next(calls) in range(10, 60, 3)
            self.file.write(data[: len(data) // 2] if is_torn else data)
            if is_torn:
                raise OSError(errno.ENOSPC, "No space left on device")

        def fileno(self):
            return 10**6  # which cannot be synced

    def tearing(path, mode="r", **options):
        return (Tearing if mode == "ab" else lambda file: file)(opening(path, mode, **options))

    monkeypatch.setattr(Path, "open", tearing)
    assert_same_logs(train(scored, callbacks=log_late, **TASK).run_dir, clean)


EDITS = {
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "capitals": str.upper,
    "words": lambda text: text.replace("_", " ").title(),
    "NA for empty cells": lambda text: text.replace(",,", ",NA,"),
    "small letters": str.lower,
    "sorted": lambda text: "".join(sorted(text.splitlines(keepends=True), reverse=True)),
}


def edit(folder, change):
    for path in folder.glob("*.csv"):
        path.write_text(change(path.read_text()))


@pytest.mark.parametrize("form", EDITS)
def test_files_that_are_saved_again_during_the_run_are_put_right(train, clean, form):
    callbacks = [log_late, lambda event: event.step in (22, 44) and edit(event.run_dir, EDITS[form])]
    assert_same_logs(train(scored, callbacks=callbacks, **TASK).run_dir, clean)


@pytest.mark.parametrize("form", ["decimal commas", "capitals"])
def test_so_are_figures_that_came_after_the_last_checkpoint(train, form):
    def success(folder):
        ((runs,),) = (methods.values() for methods in collect(folder)[0].values())
        return runs[0].success

    run = partial(train, scored, **TASK | {"steps": 20})
    edited, plain = run().run_dir, run().run_dir
    edit(edited, EDITS[form])
    for folder in (edited, plain):
        resume(folder, env=scored, steps=60)
    assert success(edited) == success(plain) and list(success(plain)) == [20, 40, 60]
    assert (edited / "figures.csv").read_text().lower() == (plain / "figures.csv").read_text().lower()
