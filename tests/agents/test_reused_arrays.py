"""A user's own loop, on envs that write each observation over the last."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import leaves
from tasks import Walk
from test_agent import new_agent

from mex_torch import MexError

STEPS = 25


def into(buffer, values):
    buffer[:] = torch.from_numpy(values) if isinstance(buffer, torch.Tensor) else values
    return buffer


def writers():
    """Each shows an observation of `Walk` in something that it has shown before."""
    one_dict, x, view, rows = {}, np.zeros(1, "f4"), np.zeros((5, 6), "u1"), np.zeros((2, 1), "f4")
    tensor, numbers, last = torch.zeros(1), [0.0], [np.zeros(1, "f4")]

    def spoiling_the_last(seen):
        last[0] += 1
        last[0] = seen["x"]
        return seen

    return {
        "one dict": lambda seen: one_dict.update(seen) or one_dict,
        "every part": lambda seen: {"x": into(x, seen["x"]), "view": into(view, seen["view"])},
        "one part": lambda seen: seen | {"x": into(x, seen["x"])},
        "views": lambda seen: seen | {"x": into(rows, seen["x"])[1]},
        "a tensor": lambda seen: seen | {"x": into(tensor, seen["x"])[:]},
        "a list": lambda seen: seen | {"x": into(numbers, seen["x"])},
        "a new array, and the last one changed": spoiling_the_last,
    }


def learned(show, acts=lambda step: True, given=lambda seen: seen, show_mask=np.copy, masks="act"):
    env, rng = Walk(), np.random.default_rng(0)
    agent, (observation, info), step = new_agent(env), env.reset(seed=0), 0
    observation, mask = show(observation), show_mask(info["action_mask"])
    for _ in range(STEPS):
        action = agent.act(given(observation), mask) if acts(step) else rng.choice(np.flatnonzero(mask)) - 1
        following, reward, *ends, info = env.step(action)
        following, next_mask = show(following), show_mask(info["action_mask"])
        passed = {"act": (), "first": (mask,), "both": (mask, next_mask)}[masks]
        agent.observe(observation, action, reward, following, *ends, *passed)
        observation, mask, step = following, next_mask, step + 1
        if any(ends):
            observation, info = env.reset()
            observation, mask, step = show(observation), show_mask(info["action_mask"]), 0
    return leaves(agent.state_dict())


@pytest.mark.parametrize(
    "acts", [lambda step: True, lambda step: step % 3 == 0], ids=["act", "a teacher too"]
)
@pytest.mark.parametrize("kind", writers())
def test_it_learns_as_with_fresh_arrays(kind, acts):
    assert learned(writers()[kind], acts) == learned(copy.deepcopy, acts)


def test_act_may_be_given_a_copy():
    assert learned(writers()["every part"], given=copy.deepcopy) == learned(copy.deepcopy)


@pytest.mark.parametrize("masks", ["act", "first", "both"])
def test_a_mask_may_be_reused(masks):
    mask = np.zeros(3, bool)
    reused = learned(copy.deepcopy, show_mask=lambda values: into(mask, values), masks=masks)
    assert reused == learned(copy.deepcopy, masks=masks)


@pytest.mark.parametrize("is_one_dict", [True, False])
def test_so_may_a_mask_in_the_observation(is_one_dict):
    space = spaces.Dict(action_mask=spaces.MultiBinary(2))
    agent = new_agent(type("Env", (), {"observation_space": space, "action_space": spaces.Discrete(2)}))
    seen = {"action_mask": np.int8([1, 0])}
    for _ in range(4):
        action, mask = agent.act(seen), 1 - seen["action_mask"]
        seen["action_mask"] = mask if is_one_dict else into(seen["action_mask"], mask)
        agent.observe(seen, action, 0.0, seen if is_one_dict else dict(seen), False, False)
    assert agent.learner.experience.replay.forbidden(np.arange(4), 0)[:, 0].tolist() == [0, 1, 0, 1]


def test_a_vector_env_may_reuse_its_batch_and_reset_into_it():
    def run(copies):
        make = [lambda: gymnasium.make("CartPole-v1", max_episode_steps=4)] * 2
        vector = SyncVectorEnv(make, copy=copies, autoreset_mode=AutoresetMode.SAME_STEP)
        agent, (batch, _) = new_agent(vector.envs[0]), vector.reset(seed=0)
        for _ in range(10):
            actions = [agent.act(batch[index], env_index=index) for index in range(2)]
            following, *outcome, info = vector.step(np.array(actions))
            for index, (reward, *ends) in enumerate(zip(*outcome, strict=True)):
                last = (info["final_obs"] if any(ends) else following)[index]
                agent.observe(batch[index], actions[index], reward, last, *ends, env_index=index)
            batch = following
        return leaves(agent.state_dict())

    assert run(copies=False) == run(copies=True)


@pytest.mark.parametrize("kind", ["one dict", "one part", "a tensor"])
def test_with_a_teacher_alone_the_first_observation_is_lost_and_it_says_so(kind):
    with pytest.raises(MexError, match="Copy each one"):
        learned(writers()[kind], acts=lambda step: False)


def test_a_teachers_one_step_episodes_in_one_array_are_refused_too():
    agent, seen = new_agent(gymnasium.make("CartPole-v1")), np.zeros(4)
    with pytest.raises(MexError, match="Copy each one"):
        for number in range(2):
            agent.observe(into(seen, number), 0, 1.0, seen, True, False)


def test_what_really_stays_the_same_may_be_one_object():
    view = np.zeros((5, 6), "u1")
    constant = {"x": np.float32([1]), "view": view}
    for show in (lambda seen: seen | {"view": view}, lambda seen: constant):
        for acts in (lambda step: True, lambda step: False):
            assert learned(show, acts) == learned(lambda seen, show=show: copy.deepcopy(show(seen)), acts)
