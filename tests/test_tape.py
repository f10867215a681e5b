"""Replayed, compiled and stacked updates, against the plain ones that they stand for."""

import gc
import os
import signal
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_run, assert_same_story, episodes, resume, weights
from taping import CASES, SMALL, together

from mex_torch.agents import table
from mex_torch.agents.agent import Agent
from mex_torch.data import experience
from mex_torch.data.replay import Transition
from mex_torch.hypotheses.discrete_q import DiscreteQ
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.run.lockstep import train_together
from mex_torch.settings import Settings
from mex_torch.tape import replayer
from mex_torch.tape.kernels import by_kernels
from mex_torch.tape.products import product
from mex_torch.tape.recording import fresh, record
from mex_torch.tape.stacking import Stacker

IMAGES = {"env": "minigrid:MiniGrid-Empty-5x5-v0", "wrappers": ["minigrid.wrappers:ImgObsWrapper"]}


def test_a_replay_sees_new_inputs_and_recording_changes_nothing():
    total, numbers = torch.zeros(2), iter(range(1, 9))

    def add_a_square():
        (number,) = fresh(lambda: (np.full(2, next(numbers), np.float32),), total.device)
        return total.add_(number.square()).sum()

    tape = record(add_a_square)
    replay = by_kernels(tape)
    assert total.tolist() == [0, 0]
    replay()
    tape.refresh()
    replay()
    assert (total.tolist(), tape.result.item()) == ([5, 5], 10)


@pytest.mark.parametrize("function", [lambda x: x.item(), torch.rand_like, torch.nonzero])
def test_what_a_replay_would_get_wrong_is_refused(function):
    with pytest.raises(RuntimeError, match="cannot be replayed"):
        record(lambda: function(torch.ones(1)))


@pytest.mark.parametrize(("env", "settings"), [*CASES, ("mex/RiverSwim-v0", {"measure": "regret"})])
def test_a_replayed_run_is_the_plain_run_to_the_bit(train, monkeypatch, env, settings):
    recorded = []
    monkeypatch.setattr(replayer, "record", lambda function: recorded.append(1) or record(function))
    replayed = train(env, steps=260, **SMALL, **settings)
    assert 2 <= len(recorded) <= 3
    recorded.clear()
    monkeypatch.setattr(QFunction, "update_path", lambda self: None)
    assert_same_story(replayed.run_dir, train(env, steps=260, **SMALL, **settings).run_dir)
    assert not recorded


def test_a_finished_run_frees_its_agent_at_once(train, monkeypatch):
    agents, close = [], Agent.close
    monkeypatch.setattr(Agent, "close", lambda self: agents.append(weakref.ref(self)) or close(self))
    gc.disable()
    try:
        train("CartPole-v1", steps=210, **SMALL)
        assert [agent() for agent in agents] == [None]
    finally:
        gc.enable()


@pytest.mark.parametrize(("env", "settings"), CASES)
def test_a_stacked_seed_learns_what_it_would_alone(train, tmp_path, env, settings):
    assert set(together(tmp_path, [1, 2, 3], env=env, steps=212, **settings).values()) == {None}
    alone = train(env, steps=212, seed=2, **SMALL, **settings).run_dir
    untrained = train(env, steps=212, learning_rate=1e-12, seed=2, **SMALL, **settings).run_dir
    moved = (weights(alone) - weights(untrained)).norm()
    assert (weights(tmp_path / "2") - weights(alone)).norm() < 0.01 * moved
    sizes = [(folder / "checkpoint.pt").stat().st_size for folder in (tmp_path / "2", alone)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_stacked_seeds_share_nothing_and_resume_exactly(tmp_path, env):
    together(tmp_path / "a", [1, 2, 3], env=env, steps=300)
    together(tmp_path / "b", [1, 5, 4], env=env, steps=251)
    together(tmp_path / "b", [1, 5, 4], env=env, steps=300)
    assert_same_run(tmp_path / "a/1", tmp_path / "b/1")
    assert not torch.equal(weights(tmp_path / "a/1"), weights(tmp_path / "a/2"))
    assert resume(tmp_path / "a/2", steps=310).summary["steps"] == 310


def test_a_stack_takes_in_seeds_at_any_step_and_outlives_one_that_fails(tmp_path):
    together(tmp_path, [1], env="CartPole-v1", steps=230)
    together(tmp_path, [2], env="CartPole-v1", steps=210)
    (tmp_path / "2/checkpoint.pt").write_bytes(b"")
    endings = together(tmp_path, [1, 2, 3, 4], env="CartPole-v1", steps=280)
    assert "damaged" in str(endings.pop(tmp_path / "2"))
    assert list(endings.values()) == [None] * 3
    for folder in endings:
        rows = episodes(folder)
        assert [row["step"] for row in rows] == np.cumsum([row["length"] for row in rows]).tolist()


def test_unlike_runs_form_groups_that_are_merged_once(tmp_path, monkeypatch):
    merges, merge = [], Stacker.merge
    monkeypatch.setattr(Stacker, "merge", lambda self, tapes: merges.append(len(tapes)) or merge(self, tapes))
    runs = {
        tmp_path / str(seed): SMALL | {"steps": 220, "seed": seed, "eta": 1 + seed % 2} for seed in range(4)
    }
    train_together(runs, lambda path, step: None, lambda path, ending: None)
    assert merges == [2] * 4  # acting and learning, in each group


def test_a_signal_between_two_seeds_stops_both_at_the_same_step(tmp_path):
    def signal_before_the_second(path, step):
        if (path.name, step) == ("2", 50):
            signal.raise_signal(signal.SIGTERM)

    endings = {}
    runs = {tmp_path / str(seed): SMALL | {"seed": seed} for seed in (1, 2)}
    train_together(runs, signal_before_the_second, endings.__setitem__)
    assert ["step 51, and saved" in str(each) for each in endings.values()] == [True, True]


def test_agents_that_cannot_be_stacked_take_turns(train, tmp_path):
    task = {"env": "mex/RiverSwim-v0", "agent": "ucb-mb", "steps": 240}
    together(tmp_path, [1, 2], **task)
    assert_same_run(tmp_path / "2", train(seed=2, **task, **SMALL).run_dir)


@pytest.mark.filterwarnings("error:--compile")
@pytest.mark.slow
def test_a_compiled_run_learns_the_same_and_resumes_exactly(train):
    def run(steps, **settings):
        return train("CartPole-v1", steps=steps, **SMALL | {"hidden": [8]}, **settings).run_dir

    plain, compiled = run(212), run(212, compile=True)
    assert (
        0
        < (weights(compiled) - weights(plain)).norm()
        < 0.01 * (weights(plain) - weights(run(212, learning_rate=1e-12))).norm()
    )
    assert_same_run(compiled, resume(run(205, compile=True), steps=212).run_dir)


@pytest.mark.filterwarnings("error:--compile")
@pytest.mark.slow
def test_a_compiled_stack_learns_the_same(tmp_path):
    def run(name, **settings):
        endings = together(tmp_path / name, [1, 2], env="CartPole-v1", steps=212, hidden=[8], **settings)
        assert set(endings.values()) == {None}
        return weights(tmp_path / name / "2")

    plain, compiled = run("plain"), run("compiled", compile=True)
    assert 0 < (compiled - plain).norm() < 0.01 * (plain - run("untrained", learning_rate=1e-12)).norm()


@pytest.mark.parametrize("columns", [2, 40])
def test_a_product_is_torchs_and_contiguous_as_adam_needs(columns):
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 1, columns), (3, 48, 32), (3, 32, columns)
    bias, left, right = (torch.randn(shape, generator=generator) for shape in shapes)
    torch.testing.assert_close(product(bias, left, right), bias + left @ right)
    torch.testing.assert_close(product(left, right), left @ right)
    assert product(left, right).is_contiguous()


@pytest.mark.slow
def test_with_no_compiler_a_run_goes_on_with_a_note(train, tmp_path):
    plain = train("CartPole-v1", steps=220, **SMALL).run_dir
    command = ["train", "--config", plain / "config.toml", "--compile", "--run-dir", tmp_path / "run"]
    variables = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(
        [sys.executable, "-m", "mex_torch", *command],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert "the run goes on without it" in result.stderr
    assert_same_run(plain, tmp_path / "run")


def test_compiling_what_is_not_replayed_gets_a_note(train):
    with pytest.warns(UserWarning, match="--compile does nothing"):
        train("FrozenLake-v1", agent="mex-mb", steps=1, compile=True)


@pytest.mark.parametrize(
    "task",
    [
        {"env": "CartPole-v1", "horizon": 2, "replay_size": 50},  # its table has to grow
        {"env": "Taxi-v4"},
        {"env": "Pendulum-v1", "agent": "mex-rnn"},
        IMAGES,
    ],
)
def test_a_replay_on_the_device_gives_the_same_run(train, monkeypatch, task):
    on_the_host = train(steps=240, **task, **SMALL).run_dir
    begun_on_the_host = train(steps=100, **task, **SMALL).run_dir
    monkeypatch.setattr(experience, "_is_remote", lambda device: True)
    assert_same_run(on_the_host, train(steps=240, **task, **SMALL).run_dir)
    assert_same_run(on_the_host, resume(begun_on_the_host, steps=240).run_dir)


@pytest.mark.parametrize("agent", ["mex-mf", "ps-mf"])
@pytest.mark.parametrize("actions", [spaces.Discrete(2), spaces.Box(-1, 1, (2,))])
@pytest.mark.parametrize("observations", [spaces.Box(0, 1, (3,)), spaces.Box(0, 255, (6, 6, 3), np.uint8)])
def test_an_update_never_reads_from_its_device(monkeypatch, agent, observations, actions):
    """A meta tensor has no values, so whatever would make a GPU synchronise fails on it."""
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # in place, as for CUDA
    monkeypatch.setattr(table, "_check_device", lambda device: None)
    monkeypatch.setattr(torch, "_fused_adam_", lambda *args, **kwargs: None)  # it has no meta kernel
    monkeypatch.setattr(replayer, "prepare", lambda tape, compiles: lambda: None)
    learner = table.build_agent(observations, actions, Settings(agent=agent, device="meta", **SMALL), 0)
    for _ in range(5):
        seen = learner.observations.encode_one(observations.sample())
        learner.observe(
            Transition(seen, learner.actions.sample(np.random.default_rng(0)), 1, seen, False, False)
        )
    for _ in range(3):
        learner.updater.update()
    assert learner.updater.terms.mean_loss.is_meta
    with pytest.raises(RuntimeError, match="meta"):
        learner.updater.check_health()


def test_a_subclass_runs_its_own_python_at_every_update(train, monkeypatch):
    calls = []

    class Counting(DiscreteQ):
        def terms(self, batch):
            calls.append(1)
            return super().terms(batch)

    def build(spaces, settings, generator):
        return Counting(spaces.features, spaces.actions.size, settings, generator)

    monkeypatch.setitem(table.CLASSES, "counting", build)
    train("CartPole-v1", agent="mex-counting", steps=230, **SMALL)
    assert len(calls) == 30
