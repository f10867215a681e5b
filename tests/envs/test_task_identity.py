"""A run never changes tasks unnoticed."""

import shutil
import time
from pathlib import Path

import gymnasium
import pytest
from helpers import ROOT, TESTS, assert_same_run, episodes, resume
from tasks import OneStep

from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.envs.sampled import POMDPEnv
from mex_torch.report.results import collect
from mex_torch.sweep.baselines import train_baseline
from mex_torch.sweep.plan import plan
from mex_torch.sweep.scheduler import _final_summary

TIGER = (ROOT / "envs/tiger.POMDP").read_text()
TAME_TIGER = TIGER.replace("-100", "+100")


@pytest.fixture(autouse=True)
def beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.POMDP").write_text(TIGER)


@pytest.mark.parametrize(
    "task", [{"env": "t.POMDP"}, {"env": "mex/PSR-v0", "env_kwargs": {"model": "t.POMDP"}}], ids=str
)
def test_an_edited_model_is_refused_and_one_only_saved_again_is_not(train, capsys, task):
    folder = train(**task, horizon=4, steps=8).run_dir
    Path("t.POMDP").write_text(TAME_TIGER)
    with pytest.raises(MexError, match=r"file t\.POMDP has changed"):
        resume(folder, steps=12)
    assert main(["eval", str(folder)]) == 1
    assert "another task" in capsys.readouterr().err
    assert main(["eval", str(folder), "--env", task["env"]]) == 0

    Path("t.POMDP").write_bytes(("# mine\n" + TIGER).replace("\n", "\r\n").encode("utf-8-sig"))
    assert resume(folder, steps=12).summary["steps"] == 12


def test_a_file_that_the_env_reads_is_part_of_the_task_and_one_that_it_writes_is_not(train):
    def make(pay, log):
        reward = float(Path(pay).read_text())
        env = OneStep(reward=lambda action: reward)
        env.close = lambda: Path(log).write_text(str(time.time_ns()))
        return env

    for name in ("pay.txt", "log.txt"):
        Path(name).write_text("1")
    folder = train(make, env_kwargs={"pay": "pay.txt", "log": "log.txt"}, steps=3).run_dir
    resume(folder, env=make, steps=6)
    Path("pay.txt").write_text("2")
    with pytest.raises(MexError, match=r"file pay\.txt has changed"):
        resume(folder, env=make, steps=9)


@pytest.mark.parametrize(
    ("make", "part"),
    [
        (lambda other: gymnasium.make("FrozenLake-v1", is_slippery=other), "id or arguments"),
        (lambda other: gymnasium.wrappers.TimeLimit(OneStep(), 5 + other), "time limit"),
        (
            lambda other: (Path("t.POMDP").write_text([TIGER, TAME_TIGER][other]), POMDPEnv("t.POMDP", 4))[1],
            "model",
        ),
    ],
)
def test_another_env_from_python_is_refused_and_reported_apart(train, tmp_path, make, part):
    folder = train(make(False), steps=5).run_dir
    with pytest.raises(MexError, match=f"{part} has changed"):
        resume(folder, env=make(True), steps=9)
    train(make(True), steps=5, seed=1)
    train(make(True), steps=5, seed=2)
    assert sorted(len(methods["mex-mf"]) for methods in collect(tmp_path)[0].values()) == [1, 2]


class Levels(OneStep):
    def __init__(self, pay=1, level=0, port=80, secret="hunter2"):
        super().__init__(reward=lambda action: pay)
        self._pay, self.level, self.port, self.secret = pay, level, port, secret

    def step(self, action):
        self.level += 1
        return super().step(action)


def test_an_instance_with_other_arguments_is_refused_unless_they_are_its_state_or_its_setup(train):
    folder = train(env := Levels(), steps=3).run_dir
    assert "hunter2" not in (folder / "summary.json").read_text()
    with pytest.raises(MexError, match=r"argument pay has changed \(1 then, 2 now\)"):
        resume(folder, env=Levels(pay=2), steps=6)
    for steps, same in [(4, env), (5, Levels(port=81)), (6, Levels(pay=1.0))]:
        assert resume(folder, env=same, steps=steps).summary["steps"] == steps


def test_a_resumed_run_may_name_the_module_that_registers_its_env(train):
    folder = train("Walk-v0", steps=3).run_dir
    assert resume(folder, env="tasks:Walk-v0", steps=4).summary["steps"] == 4
    with pytest.raises(MexError, match="cannot change env"):
        resume(folder, env="helpers:Walk-v0", steps=5)


def test_an_env_that_is_unlike_the_one_before_is_refused(train):
    class Unrelated(gymnasium.Env):
        observation_space, action_space, reset = (
            OneStep.observation_space,
            OneStep().action_space,
            lambda *_, **__: (0, {}),
        )

    with pytest.raises(MexError, match="class has changed"):
        resume(train(OneStep, steps=5).run_dir, env=Unrelated, steps=9)
    folder = train("CartPole-v1", steps=5).run_dir
    with pytest.raises(MexError, match="id or arguments has changed"):
        resume(folder, env=gymnasium.make("CartPole-v1", sutton_barto_reward=True), steps=9)
    assert resume(folder, env=gymnasium.make("CartPole-v1"), steps=9).summary["steps"] == 9


def test_a_sweep_does_not_take_a_run_on_another_model_for_finished(train, tmp_path):
    flags = {"env": ["t.POMDP"], "horizon": [4], "steps": [8], "agent": ["mex-mf", "sb3-dqn"]}
    (ours,), (theirs,) = (each.runs.values() for each in plan(None, flags))
    folder = train(**ours).run_dir
    train_baseline(Path("sb3"), theirs, lambda step: None)
    assert _final_summary(folder, ours)
    Path("t.POMDP").write_text(TAME_TIGER)
    assert not _final_summary(folder, ours)
    with pytest.raises(MexError, match="another task"):
        train_baseline(Path("sb3"), theirs, lambda step: None)
    train(**ours | {"seed": 1})
    assert [" version=" in task for task in collect(tmp_path)[0]] == [True, True]


@pytest.mark.parametrize("horizon", [150, 250])
def test_the_horizon_sets_the_time_limit_either_way(train, horizon):
    instance = gymnasium.make("MountainCar-v0")
    for env in ("MountainCar-v0", instance):
        run = train(
            env,
            wrappers=["gymnasium.wrappers:TimeLimit(210)"],
            horizon=horizon,
            steps=250,
            eval_episodes=1,
            updates_per_step=0.01,
        )
        assert (episodes(run.run_dir)[0]["length"], run.summary["eval_return"]) == (horizon, -horizon)
    assert instance.get_wrapper_attr("_max_episode_steps") == 200


def test_a_limit_inside_the_env_that_the_horizon_cannot_raise_is_named(train):
    with pytest.warns(UserWarning, match="truncates episodes before --horizon"):
        train(OneStep(terminated=False, truncated=True), horizon=5, steps=2)


def test_a_stored_run_whose_horizon_did_nothing_keeps_the_limit_that_it_had(train, tmp_path):
    folder = shutil.copytree(TESTS / "stored_runs/format1/unused-horizon", tmp_path / "old")
    train(None, config=folder / "config.toml", seed=1)
    assert [task.rpartition(" ")[2] for task in collect(tmp_path)[0]] == ["time_limit=200", "time_limit=300"]
    for steps in (390, 400):
        resume(folder, steps=steps)
    assert [row["length"] for row in episodes(folder)] == [200, 200]


def test_an_env_cannot_change_its_arguments_for_others(train):
    def make(queue):
        return OneStep(reward=lambda action: queue.append(0) or len(queue))

    given = {"queue": [0]}
    run = train(make, env_kwargs=given, steps=6, eval_every=2)
    assert [row["return"] for row in episodes(run.run_dir)] == [2, 3, 4, 5, 6, 7]
    assert given == {"queue": [0]}
    assert_same_run(run.run_dir, train(make, config=run.run_dir / "config.toml").run_dir)


@pytest.mark.parametrize(
    "task",
    [
        {"env": "mex/DeepSea-v0", "env_kwargs": {"noisy": "false"}},
        {"env": "FrozenLake-v1", "env_kwargs": {"is_slippery": "no"}},
        {"env": lambda **anything: OneStep(), "env_kwargs": {"hard": "False"}},
        {"env": lambda config: OneStep(), "env_kwargs": {"config": {"noisy": "false"}}},
        {"env": "CartPole-v1", "wrappers": ["gymnasium.wrappers:TimeAwareObservation('false')"]},
        {"env": "CartPole-v1", "wrappers": ["gymnasium.wrappers:TimeAwareObservation(flatten='false')"]},
    ],
)
def test_false_in_quotes_is_never_taken_for_true(train, task):
    with pytest.raises(MexError, match="would count as true"):
        train(**task)
