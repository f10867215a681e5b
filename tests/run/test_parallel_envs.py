"""Several copies of an env feeding one learner: our own, and those of a vector env."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from helpers import SMALL, assert_same_run, assert_same_story, episodes, resume, saved_step, slow
from tasks import Doors, Faulty, Walk, signal_at

import mex_torch
from mex_torch import MexError
from mex_torch.agents.learner import Learner

PARENT = os.getpid()
pytestmark = pytest.mark.usefixtures("short_warm_up")


class Counter(gymnasium.Env):
    """Shows its episode's name, its step and the last action. Episodes have random lengths and endings."""

    observation_space, action_space = spaces.Box(0, np.inf, (3,), np.float64), spaces.Discrete(2)

    def __init__(self, seconds=0.0, dies_at=None):
        self.pause, self.fatal_step = seconds, dies_at  # under other names, so no part of the task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.steps, self.length = self.np_random.integers(10**9), 0, self.np_random.integers(1, 7)
        return np.float64([self.name, 0, 0]), {}

    def step(self, action):
        time.sleep(self.pause)
        if self.fatal_step == self.steps and os.getpid() != PARENT:
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps += 1
        is_last, is_cut = self.steps == self.length, self.name % 2 == 0
        info = {"process": os.getpid()}
        return (
            np.float64([self.name, self.steps, action]),
            1.0,
            is_last and not is_cut,
            is_last and is_cut,
            info,
        )


def in_mode(mode, make=Counter, kind=SyncVectorEnv):
    return kind([make] * 3, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Counter, {"envs": 3}),
        *((partial(in_mode, mode), {}) for mode in AutoresetMode),
        (partial(in_mode, AutoresetMode.SAME_STEP, kind=AsyncVectorEnv), {}),
        *slow(*((lambda mode=mode: DictInfoToList(in_mode(mode)), {}) for mode in AutoresetMode)),
    ],
)
def test_no_transition_crosses_a_reset_and_none_is_lost(train, env, settings):
    events = []
    run = train(env, steps=100, callbacks=events.append, **settings, **SMALL)
    assert {event.env_index for event in events} == {0, 1, 2}
    for index in range(3):
        name, step = None, 0
        for seen in (event.transition for event in events if event.env_index == index):
            assert step == 0 or seen.observation[0] == name
            name = seen.observation[0]
            assert seen.observation[1] == step and seen.reward == 1
            assert seen.next_observation.tolist() == [name, step + 1, seen.action]
            step = 0 if seen.terminated or seen.truncated else step + 1
    replay = mex_torch.load_agent(run.run_dir).learner.experience.replay
    names, steps, _ = replay.observations.take(replay.state)["features"].T
    assert (steps == replay.step).all() and len({*zip(names, replay.episode, strict=True)}) == len(
        {*names}
    ) > 20
    assert all(row["return"] == row["length"] for row in episodes(run.run_dir))


def test_the_copies_get_the_steps_asked_for_and_no_more(train):
    made = []
    train(lambda: made.append(Faulty(Walk(), 10**9, None)) or made[-1], envs=4, steps=50, eval_episodes=0)
    assert len(made) == 4 and sum(env.steps for env in made) == 50


def test_slow_copies_go_in_subprocesses_and_play_the_same(train, monkeypatch):
    def run(slow_step):
        monkeypatch.setattr("mex_torch.run.collect.copies._SLOW_STEP", slow_step)
        processes = set()
        folder = train(
            lambda: Faulty(Walk(noise="numpy"), 0, lambda *result: (*result[:4], {"process": os.getpid()})),
            callbacks=lambda event: processes.add(event.info["process"]),
            **SMALL | {"envs": 3, "steps": 60},
        ).run_dir
        return folder, len(processes)

    (apart, many), (together, one) = run(0), run(60)
    assert (many, one) == (3, 1)
    assert_same_run(apart, together)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (partial(Walk, noise="random"), {"envs": 3}),
        (partial(in_mode, AutoresetMode.NEXT_STEP, Walk), {}),
        *slow(
            (partial(Counter, 0.002), {"envs": 3, "agent": "mex-rnn", "sequence_length": 4}),
            (partial(in_mode, AutoresetMode.DISABLED), {}),
            (partial(gymnasium.make_vec, "CartPole-v1", 4), {}),
        ),
    ],
)
def test_a_run_resumes_exactly_from_the_middle_of_a_round(train, env, settings):
    settings = settings | SMALL | {"replay_size": 100}
    pieces = train(env, steps=3, **settings).run_dir
    resume(pieces, env=env, steps=31)
    resume(pieces, env=env, steps=60, callbacks=lambda event: event.step == 43 and event.stop())
    resume(pieces, env=env)
    assert_same_run(pieces, train(env, steps=60, **settings).run_dir)


def test_a_signal_in_the_middle_of_a_round_costs_nothing(train, tmp_path):
    settings, steps = SMALL | {"envs": 3, "steps": 60, "eval_every": 25}, [-1, 9, -1, -1]
    with pytest.raises(KeyboardInterrupt, match="and saved"):
        train(lambda: signal_at(Walk(), steps.pop()), run_dir=tmp_path, **settings)
    resume(tmp_path, env=Walk)
    assert_same_story(tmp_path, train(Walk, **settings).run_dir)


def test_a_worker_that_dies_is_named_and_costs_nothing(train, tmp_path):
    settings = SMALL | {"envs": 3, "steps": 60}
    with pytest.raises(MexError, match=r"copy \d has died, with exit code -9"):
        train(partial(Counter, 0.002, dies_at=3), run_dir=tmp_path, **settings)
    assert saved_step(tmp_path) > 10
    resume(tmp_path, env=Counter)
    assert_same_run(tmp_path, train(Counter, **settings).run_dir)


def test_a_workers_own_error_keeps_its_type_and_its_traceback(train, tmp_path):
    def fail(*result):
        return result if os.getpid() == PARENT else {}["gear"]

    with pytest.raises(KeyError, match=r"(?s)gear.*in fail"):
        train(lambda: Faulty(Counter(0.002), 4, fail), envs=2, steps=60, run_dir=tmp_path, **SMALL)
    assert saved_step(tmp_path) > 8


SCRIPT = """
import multiprocessing, os, sys, time
import gymnasium, mex_torch

print("the script runs", flush=True)
multiprocessing.set_start_method(sys.argv[1])

class Slow(gymnasium.envs.registration.load_env_creator("gymnasium.envs.classic_control:CartPoleEnv")):
    def step(self, action):
        time.sleep(0.002)
        print("a word from the env")
        return *super().step(action)[:4], {"process": os.getpid()}

class Plain(gymnasium.Wrapper):
    pass

gymnasium.register("Slow-v0", "__main__:Slow")
seen = set()
mex_torch.train(
    env="Slow-v0", wrappers=["__main__:Plain"], envs=2, steps=60, eval_episodes=0, quiet=True,
    callbacks=lambda event: seen.add(event.info["process"]),
)
print(len(seen), "processes")
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_script_needs_no_main_guard_where_python_does_not_fork(tmp_path, method):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py", method], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout + done.stderr).count("the script runs") == 1 and "2 processes" in done.stdout, (
        done.stderr
    )
    assert len([*tmp_path.glob("runs/*")]) == 1


@pytest.mark.slow
def test_copies_that_cannot_be_sent_to_a_subprocess_take_turns(train, monkeypatch):
    lock, settings = threading.Lock(), SMALL | {"envs": 2, "steps": 20}
    forked = train(lambda: lock and Counter(0.002), **settings).run_dir
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: "spawn")
    with pytest.warns(UserWarning, match="take turns.*cannot pickle"):
        assert_same_run(train(lambda: lock and Counter(0.002), **settings).run_dir, forked)


def test_a_native_vector_env_gets_seeds_that_fit_a_c_int(train):
    class Native(CartPoleVectorEnv):
        def reset(self, *, seed=None, options=None):
            np.int32((seed or 0) + self.num_envs)
            return super().reset(seed=seed, options=options)

    for seed in range(3):
        train(Native(2), steps=4, seed=seed, **SMALL)


def test_a_dead_process_of_a_vector_env_is_named(train, tmp_path):
    vector = in_mode(AutoresetMode.NEXT_STEP, partial(Counter, dies_at=3), AsyncVectorEnv)
    with pytest.raises(MexError, match="process of the vector env has died"):
        train(vector, steps=60, run_dir=tmp_path, **SMALL)
    assert saved_step(tmp_path) > 5
    for process in vector.processes:
        process.kill()
    vector.closed = True


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_envs_masks_are_honoured(train, mode):
    vector = in_mode(mode, partial(Doors, shuffled=True))
    train(vector, steps=80, **SMALL)
    assert [env.closed_doors_tried for env in vector.envs] == [0, 0, 0]


def test_a_vector_env_that_cannot_be_copied_is_evaluated_at_the_end_and_never_sent_old_actions(train):
    robots = [Faulty(Counter(), 10**9, None) for _ in range(2)]
    vector = SyncVectorEnv(
        [lambda robot=robot: robot for robot in robots], autoreset_mode=AutoresetMode.SAME_STEP
    )
    run = train(vector, steps=40, eval_every=10, **SMALL)
    assert [row["step"] for row in episodes(run.run_dir, "evaluations.csv")] == [40]
    before = robots[0].steps
    resume(run.run_dir, env=vector, steps=50, eval_episodes=0)
    assert robots[0].steps == before + 5


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (Counter, {"envs": 2}, "needs an id, or a class"),
        (lambda: "mex/Tiger-v0", {"envs": 2, "measure": "regret"}, "needs one env"),
        (partial(in_mode, AutoresetMode.NEXT_STEP), {"envs": 2}, "has 3 copies, but envs is 2"),
        (partial(in_mode, AutoresetMode.NEXT_STEP), {"horizon": 5}, "takes no wrappers"),
        (
            lambda: gymnasium.wrappers.vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1", 2)),
            {},
            "Drop it",
        ),
    ],
)
def test_what_cannot_run_in_parallel_is_refused(train, make, settings, message):
    with pytest.raises(MexError, match=message):
        train(make(), **settings)


def test_an_agent_of_your_own_follows_several_envs():
    envs = [Counter(), Counter()]
    agent = mex_torch.Agent("mex-mf", Counter.observation_space, Counter.action_space, warm_up_steps=99)
    observations = [env.reset(seed=index)[0] for index, env in enumerate(envs)]
    for index in [0, 1] * 20:
        action = agent.act(observations[index], env_index=index)
        following, reward, *ends, _ = envs[index].step(action)
        agent.observe(observations[index], action, reward, following, *ends, env_index=index)
        observations[index] = envs[index].reset()[0] if any(ends) else following
    replay = agent.learner.experience.replay
    assert (replay.observations.take(replay.state[:40])["features"][:, 1] == replay.step[:40]).all()


@pytest.mark.slow
def test_updates_made_while_slow_copies_step_give_the_same_run(train, monkeypatch):
    threads, learn = set(), Learner.learn_burst
    monkeypatch.setattr(
        Learner, "learn_burst", lambda self: threads.add(threading.get_ident()) or learn(self)
    )

    def run(slow_round, steps=270):
        monkeypatch.setattr("mex_torch.run.collect.overlap._SLOW_ROUND", slow_round)
        return train("CartPole-v1", envs=4, steps=steps, **SMALL).run_dir

    in_turn = run(slow_round=1e9)
    assert threads == {threading.get_ident()}
    assert_same_run(in_turn, run(slow_round=0))
    assert len(threads) > 1
    assert_same_run(in_turn, resume(run(slow_round=0, steps=241), steps=270).run_dir)
