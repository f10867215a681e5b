"""Planning a sweep, and running it on local processes."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, assert_same_run, saved_step
from sweeping import QUICK, finish, stalled_worker, stalling_task, start_sweep, wait_for

import mex_torch
from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.cli.arguments import parser
from mex_torch.settings import BASELINES, machine, resolve
from mex_torch.settings.seeds import split_seed
from mex_torch.sweep import transfer
from mex_torch.sweep.baselines import train_baseline
from mex_torch.sweep.plan import plan
from mex_torch.sweep.scheduler import _final_summary


def planned(*flags):
    arguments = vars(parser(lists_constants=False).parse_args(["sweep", "--out", "out", *map(str, flags)]))
    grid = {
        name: each for name, each in arguments.items() if name not in ("out", "suite", "command", "flags")
    }
    combinations = plan(arguments.get("suite"), grid)
    return {path.as_posix(): run for each in combinations for path, run in each.runs.items()}


def unbroken(train):
    return train("CartPole-v1", steps=300, hidden=[8], batch_size=8).run_dir


def test_flags_give_every_combination_once():
    runs = planned(
        *["--eta", 1, "1.0", "inf", "--hidden", 8, 8, "--hidden", 64, 64, "--seed", 7, "--seeds", 2]
    )
    methods = ["mex-mf", "mex-mf_eta=inf", "mex-mf_hidden=8,8", "mex-mf_eta=inf_hidden=8,8"]
    assert runs.keys() == {f"CartPole-v1/{method}/seed{seed}" for method in methods for seed in (7, 8)}
    assert resolve(runs["CartPole-v1/mex-mf_hidden=8,8/seed8"]) == resolve({"hidden": (8, 8), "seed": 8})


def test_a_batch_size_that_is_given_is_never_taken_for_the_default_which_images_change():
    assert not planned("--batch-size", 128).keys() & planned().keys()


def test_a_pilot_is_extended_when_its_steps_are_no_longer_given(train):
    pilot = train("CartPole-v1", steps=5, eval_episodes=1).run_dir
    assert _final_summary(pilot, *planned("--steps", 5).values())
    assert not _final_summary(pilot, *planned().values())


def test_env_arguments_that_json_lacks_get_a_name():
    assert len(planned("--env-kwargs", "{'a': {(0, 1): 2}}", "{'a': {(0, 2): 2}}")) == 2


def test_a_folders_name_does_not_depend_on_the_rest_of_the_grid():
    assert (
        planned("--eta", 2, "--steps", 5).keys() < planned("--eta", 2, 3, "--seeds", 2, "--steps", 9).keys()
    )
    assert len(planned("--steps", 5, 9)) == 2
    assert len(planned("--agent", "mex-rnn", "--batch-size", 128, 256)) == 2


def test_a_suite_crosses_tasks_with_methods_and_flags_win(tmp_path):
    (suite := tmp_path / "suite.toml").write_text("""
        seeds = 2
        hidden = [8, 4]
        task = [{env = "A-v0", steps = 5}, {env = "B-v0", env-kwargs = [{size = 1}, {size = 2}]}]
        method = [{eta = [2, inf]}, {agent = "ps-mf", hidden = [[1], [2]]}]
    """)
    runs = planned("--suite", suite)
    assert len(runs) == 3 * 4 * 2
    assert runs["A-v0/mex-mf_eta=2_hidden=8,4/seed1"]["steps"] == 5
    assert runs["B-v0_size=2/ps-mf_hidden=1/seed0"]["env_kwargs"] == {"size": 2}
    assert {run["steps"] for run in planned("--suite", suite, "--steps", 9).values()} == {9}
    assert len(planned("--suite", suite, "--seeds", 1, "--hidden", 3)) == 3 * 3


@pytest.mark.parametrize("suite", sorted(ROOT.glob("envs/*.toml")), ids=lambda path: path.name)
@pytest.mark.slow
def test_each_kind_of_run_in_our_suites_starts(tmp_path, suite):
    def start(folder, given):
        if given.get("agent") in BASELINES:
            return train_baseline(folder, given, lambda step: None)
        return mex_torch.train(run_dir=folder, quiet=True, **given)

    combinations = plan(suite, {"steps": [3], "eval_episodes": [1], "seeds": [1]})
    for each in combinations:
        ((folder, given),) = each.runs.items()
        start(tmp_path / folder, given | {"horizon": 10} if "Sparse" in given["env"] else given)
    assert len(list(tmp_path.rglob("summary.json"))) == len(combinations) > 1


@pytest.mark.parametrize("name", ["../../x", "/etc/x", "..", "a\\..\\b", "a\nb", "é" * 500, "C:x"])
def test_a_name_is_never_a_path(name):
    first, second = map(Path, planned("--env", name, name + "?"))
    assert first != second
    assert len(first.parts) == 3
    assert all(part.isascii() and part[0] != "." and len(part) < 120 for part in first.parts)
    assert not set(first.as_posix()) & set("\\:\n")


@pytest.mark.parametrize(
    ("flags", "suite", "message"),
    [
        (["--eta", "1", "-1"], "", "Bad value '-1' for eta"),
        (["--seeds", "0"], "", "seeds is how many"),
        (["--stack", "0"], "", "at least 1"),
        (["--etta", "1"], "", "Did you mean '--eta'"),
        (["--agent", "mex-mff"], "", "Did you mean 'mex-mf'"),
        (["--ray", "local"], "", "a running cluster"),
        (["--env", "a/b", "a-b"], "", "would share"),
        ([], "seeds = [1, 2]", "use --seed"),
        ([], "# nothing yet", "is empty"),
        ([], "eta = []", "no value for eta"),
        ([], "[task]\nenv = 'A'", "[[task]]"),
        ([], "task = [{after = 'b'}, {name = 'b'}]", "an earlier task"),
        ([], "task = [{name = 'a'}, {name = 'a'}]", "a name of its own"),
        ([], "task = [{name = 'a'}, {after = 'a', env = 'B'}]", "needs a goal"),
        ([], "task = [{name = 'sea'}]\nmethod = [{only = 'see'}]", "Did you mean 'sea'"),
        (["--goal", "best"], "", "a valid number, or 'none', 'bsuite'"),
        ([], "[[tasks]]", "Unknown setting 'tasks'"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, capsys, flags, suite, message):
    (tmp_path / "suite.toml").write_text(suite or "steps = 1")
    assert (
        main(["sweep", "--out", str(tmp_path / "out"), "--suite", str(tmp_path / "suite.toml"), *flags]) == 1
    )
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_failure_stops_no_other_run_and_a_second_sweep_does_only_what_is_left(train, tmp_path, capsys):
    def sweep(*flags):
        return main(["sweep", "--out", str(tmp_path / "out"), *QUICK, *flags]), *capsys.readouterr()

    status, output, errors = sweep("--env", "Nowhere-v0", "CartPole-v1", "--steps", "250")
    assert (status, "Runs finished: 1. Failed: 1." in output) == (1, True)
    assert "Nowhere-v0/mex-mf_hidden=8_batch_size=8/seed0: Unknown env" in errors

    (run,) = tmp_path.glob("out/CartPole-v1/*/seed0")
    before = {path: path.stat().st_mtime_ns for path in run.iterdir()}
    assert sweep("--steps", "250", "--seeds", "3", "--stack", "2")[0] == 0
    assert {path: path.stat().st_mtime_ns for path in run.iterdir()} == before
    assert [json.loads(path.read_text())["seed"] for path in sorted(run.parent.glob("*/summary.json"))] == [
        0,
        1,
        2,
    ]

    assert sweep("--steps", "300")[0] == 0
    assert_same_run(run, unbroken(train))


def test_an_error_that_repeats_is_spelled_out_once(tmp_path, capsys):
    assert main(["sweep", "--out", str(tmp_path), "--env", "Nowhere-v0", "--seeds", "3", "--stack", "3"]) == 1
    output, errors = capsys.readouterr()
    assert (output.count("Unknown env"), errors.count("Unknown env"), errors.count("The same.")) == (1, 1, 2)


@pytest.mark.slow
def test_a_killed_worker_is_resumed_with_its_threads_pinned(train, tmp_path):
    sweep = start_sweep(tmp_path, *stalling_task(tmp_path), env=os.environ | {"OMP_NUM_THREADS": "7"})
    worker = psutil.Process(stalled_worker(tmp_path, sweep))
    assert worker.environ()["OMP_NUM_THREADS"] == "1"
    assert worker.environ()[machine.SHARING_VARIABLE] == "1"
    worker.kill()
    (tmp_path / "wait").unlink()
    assert "was killed by signal 9. Resuming." in finish(sweep)
    assert sweep.returncode == 0
    assert_same_run(*tmp_path.glob("out/*/*/seed0"), unbroken(train))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_workers_save_and_end_with_their_sweep(tmp_path, number, status):
    sweep = start_sweep(tmp_path, *stalling_task(tmp_path, steps=10**5), "--seeds", "2", "--stack", "2")
    worker = psutil.Process(stalled_worker(tmp_path, sweep))
    assert worker.environ()[machine.SHARING_VARIABLE] == "1"
    sweep.send_signal(number)
    time.sleep(0.5)
    (tmp_path / "wait").unlink()
    finish(sweep)
    assert sweep.returncode == status
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    (started,) = tmp_path.glob("out/*/*/seed*/checkpoint.pt")
    assert saved_step(started.parent) >= 230


FATAL_ENV = f"""
import os, warnings, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Fatal(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        warnings.warn("Thin ice.")
        if seed == {split_seed(0).env}:
            os._exit(3)
        return super().reset(seed=seed)

gymnasium.register("Fatal-v0", Fatal)
"""


@pytest.mark.slow
def test_a_seed_that_always_kills_its_worker_is_given_up_on_alone(tmp_path):
    (tmp_path / "fatal.py").write_text(FATAL_ENV)
    sweep = start_sweep(
        tmp_path, "--env", "fatal:Fatal-v0", *QUICK, *["--steps", "5", "--seeds", "2", "--stack", "2"]
    )
    output = finish(sweep)
    assert "seed0: Its worker died 3 times. The last exited with 3. See " in output
    assert output.count("Thin ice.") == 1
    assert [path.parent.name for path in tmp_path.glob("out/*/*/*/summary.json")] == ["seed1"]
    assert sweep.returncode == 1


def test_files_from_a_worker_stay_in_their_folder(tmp_path):
    with pytest.raises(MexError, match="not of"):
        transfer.write_run(tmp_path / "run", {"config.toml": b"", "../escaped": b""})
    assert not list(tmp_path.iterdir())
