"""Replaying steps with the goals that they went on to reach."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, assert_same_run, raw_points, resume
from tasks import Bits

import mex_torch
from mex_torch import Agent, MexError

NO_UPDATES = {"warm_up_steps": 10**6, "burst_growth": 1}


def agent_for(env, name="mex-mf", **settings):
    settings = {"compute_reward": env.get_wrapper_attr("compute_reward")} | settings
    return Agent(name, env.observation_space, env.action_space, replay_size=2_000, **settings)


def drive(agent, envs, steps):
    observations = [env.reset(seed=index)[0] for index, env in enumerate(envs)]
    for step in range(steps):
        env, before = envs[index := step % len(envs)], observations[index]
        action = agent.act(before, env_index=index)
        after, reward, *ends, _ = env.step(action)
        agent.observe(before, action, reward, after, *ends, env_index=index)
        observations[index] = env.reset()[0] if any(ends) else after
    agent.learner.catch_up()
    return agent.learner.experience


def hindsight_curve(run):
    return [value for _, value in raw_points(run.run_dir)["goals/hindsight"]]


@pytest.mark.parametrize("copies", [1, 3])
def test_a_goal_is_the_steps_own_or_one_that_its_episode_reached_later(copies):
    experience = drive(agent_for(Bits(12), **NO_UPDATES), [Bits(12) for _ in range(copies)], 120)
    replay, slots = experience.replay, np.arange(120).repeat(10)
    goals = experience.hindsight.draw(slots, np.random.default_rng(0))
    assert (goals >= 0).mean() == pytest.approx(0.8, abs=0.04)
    for slot, goal in zip(slots[goals >= 0], goals[goals >= 0], strict=True):
        assert goal in replay.next_state[slot:120][replay.episode[slot:120] == replay.episode[slot]]
    assert (goals[goals >= 0] != replay.next_state[slots[goals >= 0]]).mean() > 0.5


@pytest.mark.parametrize("name", ["mex-mf", "mex-rnn"])
@pytest.mark.parametrize("ends_at_goal", [True, False])
@pytest.mark.parametrize("crash", [None, 0])
def test_every_step_of_a_return_is_what_the_env_would_have_given_for_that_goal(name, ends_at_goal, crash):
    env = Bits(4, ends_at_goal, crash)
    experience = drive(agent_for(env, name, hindsight_share=1, **NO_UPDATES), [env], 300)
    (batch,) = experience.batches(1, return_steps=3, padded=True)
    later, units = batch.later, batch.units
    firsts = (
        batch.action,
        batch.reward,
        batch.discount,
        batch.next_observation,
        np.ones_like(batch.terminated),
    )
    laters = later.action, later.reward, later.discount, later.next_observation, later.is_real
    action, reward, discount, following, is_real = (
        np.concatenate([first[:, None], rest], axis=1) for first, rest in zip(firsts, laters, strict=True)
    )
    is_there = (following[..., 4:8] == 0).all(axis=-1)  # the desired goal, less the achieved one
    crashes = action == crash
    paid = reward * units.value + (1 - discount) * units.centre
    assert paid[is_real & ~crashes] == pytest.approx(is_there[is_real & ~crashes] - 1.0, abs=1e-3)
    assert paid[is_real & crashes & ~is_there] == pytest.approx(-11, abs=1e-3)
    assert ((discount == 0) == (crashes | (is_there & ends_at_goal)))[is_real].all()
    assert is_there[:, 0].mean() > 0.25


@pytest.mark.slow
@pytest.mark.parametrize("envs", [1, 3])
def test_it_reaches_goals_that_random_play_never_meets(train, envs):
    task = {"steps": 6_000, "eval_episodes": 30, "envs": envs}
    assert train(partial(Bits, 12), **task).summary["eval_success"] > 0.9
    assert train(partial(Bits, 12), hindsight_share=0, **task).summary["eval_success"] < 0.2


class OneAtATime(Bits):
    """Given a batch, it answers for the whole of it."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal) - 1.0


class NeedsInfo(Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["reward"]


def test_a_function_that_takes_no_batch_gives_the_same_run(train, short_warm_up):
    assert_same_run(*(train(env, steps=50, **SMALL).run_dir for env in (Bits, OneAtATime)))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: gymnasium.wrappers.TransformReward(Bits(), lambda reward: 3 * reward), "gave -1 .* paid -3"),
        (NeedsInfo, "empty info, raised KeyError"),
        (type("Without", (Bits,), {"compute_reward": None}), "for want of compute_reward"),
    ],
)
def test_a_function_that_does_not_give_the_rewards_is_not_used(train, short_warm_up, make, reason):
    with pytest.warns(UserWarning, match=reason):
        run = train(make, steps=40, **SMALL)
    assert hindsight_curve(run) == [0]


@pytest.mark.parametrize(
    "source",
    [Bits, lambda: gymnasium.vector.SyncVectorEnv([Bits] * 2)],
    ids=["one env", "vector env"],
)
def test_a_run_relabels_with_no_flag_and_resumes_exactly(train, short_warm_up, source):
    pieces, unbroken = (train(source, steps=steps, **SMALL) for steps in (30, 60))
    resume(pieces.run_dir, env=source, steps=60)
    assert_same_run(pieces.run_dir, unbroken.run_dir)
    assert hindsight_curve(unbroken) == [1]


@pytest.mark.slow
def test_a_log_is_relabelled_too(train, tmp_path):
    env, rows = Bits(6), []
    env.action_space.seed(0)
    for episode in range(150):
        (before, _), ends = env.reset(seed=episode), [False]
        while not any(ends):
            after, reward, *ends, _ = env.step(action := env.action_space.sample())
            rows.append((before, action, reward, after, *ends))
            before = after
    before, action, reward, after, terminated, truncated = zip(*rows, strict=True)
    sides = {"observations": before, "next_observations": after}
    parts = {f"{name}/{key}": [each[key] for each in side] for name, side in sides.items() for key in side[0]}
    outcomes = {"actions": action, "rewards": reward, "terminations": terminated, "truncations": truncated}
    np.savez(tmp_path / "log.npz", **parts, **outcomes)
    task = {"data": tmp_path / "log.npz", "steps": 0, "data_most_updates": 600, "eval_episodes": 40}
    with_it, without = (train(env, hindsight_share=each, **task).summary["eval_success"] for each in (0.8, 0))
    assert with_it > 0.9 > 0.7 > without


def test_an_agents_function_survives_a_copy_and_is_asked_for_after_a_load(tmp_path):
    agent = agent_for(env := Bits(), **NO_UPDATES)
    drive(agent, [env], 10)
    assert copy.deepcopy(agent).learner.experience.hindsight.is_on
    agent.save(tmp_path / "agent.pt")
    loaded = Agent.load(tmp_path / "agent.pt")
    with pytest.warns(UserWarning, match="for want of compute_reward"):
        assert not drive(loaded, [env], 5).hindsight.is_on
    loaded.compute_reward = env.compute_reward
    assert drive(loaded, [env], 5).hindsight.is_on
    with pytest.raises(MexError, match="compute_reward is Bits"):
        loaded.compute_reward = env


class Encoded(gymnasium.ObservationWrapper):
    """The bits as one number."""

    def __init__(self, size):
        super().__init__(Bits(size))
        self.observation_space = spaces.Dict(
            dict.fromkeys(self.env.observation_space, spaces.Discrete(2**size))
        )

    def observation(self, parts):
        return {key: int(bits @ 2 ** np.arange(len(bits))) for key, bits in parts.items()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.equal(achieved_goal, desired_goal) - 1.0


@pytest.mark.parametrize("size", [3, 10], ids=["one-hot", "indexed"])
def test_goals_may_be_categories(size):
    agent = agent_for(env := Encoded(size), **NO_UPDATES)
    experience, decode = drive(agent, [env], 20), agent.spaces.observations.decode
    rows, goals = experience.replay.state[:20], experience.replay.next_state[:20]
    relabelled, take = experience.hindsight.records(rows[:, None], goals), experience.replay.observations.take
    for index in range(20):
        before, after = (decode(take(each[index : index + 1])) for each in (rows, goals))
        assert decode(relabelled[index : index + 1]) == before | {"desired_goal": after["achieved_goal"]}


@pytest.mark.slow
def test_an_exported_policy_takes_goals_as_the_env_gives_them(train, short_warm_up, tmp_path):
    pytest.importorskip("onnxruntime")
    from mex_torch.run.export import export  # it compares the file with predict

    policy = mex_torch.load(train(Bits, steps=60, **SMALL).run_dir)
    assert "observation.desired_goal" in [
        each.name for each in export(policy, tmp_path / "policy.onnx").inputs
    ]
