"""Small envs whose best return is known. Importing this registers those that subprocesses need."""

import itertools
import os
import random
import signal

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

TWO_ACTIONS = spaces.Discrete(2)
ONE_TORQUE = spaces.Box(-1, 1, (1,))
THREE_CUES = spaces.Discrete(3)


class OneStep(gymnasium.Env):
    """One state, and every step ends the episode."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space=TWO_ACTIONS, reward=lambda action: 1.0, terminated=True, truncated=False):
        self.action_space = action_space
        self.reward = reward
        self.ending = terminated, truncated

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, self.reward(action), *self.ending, {}


class Cue(gymnasium.Env):
    """Shows one of three cues, and pays 1 for the action that answers it. Ignoring the cue earns 1/3.

    `show(cue, rng)` makes the observation. A continuous action must come within a fifth of the
    space's range of the answer, and is paid a little for coming closer.
    """

    def __init__(
        self,
        observation_space=THREE_CUES,
        show=lambda cue, rng: cue,
        action_space=THREE_CUES,
        answers=(0, 1, 2),
        endless=False,
    ):
        self.observation_space, self.action_space = observation_space, action_space
        self.show, self.answers, self.endless = show, answers, endless

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.next_cue(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = self.pay(action, np.asarray(self.answers[self.cue]))
        return self.next_cue(), reward, not self.endless, False, {}

    def next_cue(self):
        self.cue = int(self.np_random.integers(3))
        observation = self.show(self.cue, self.np_random)
        assert self.observation_space.contains(observation)
        return observation

    def pay(self, action, answer):
        if self.action_space.dtype.kind != "f":
            return float(np.array_equal(action, answer))
        miss = np.abs((action - answer) / (self.action_space.high - self.action_space.low)).max()
        return 1.0 if miss < 0.2 else float(0.2 - miss)


class Bits(gymnasium.Env):
    """Flips one bit at a step, towards a goal. It follows Gymnasium-Robotics' convention."""

    def __init__(self, size=8, ends_at_goal=True, crash=None):
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict(dict.fromkeys(keys, spaces.MultiBinary(size)))
        self.action_space, self.size, self.ends_at_goal, self.crash = (
            spaces.Discrete(size),
            size,
            ends_at_goal,
            crash,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, (self.bits, self.goal) = 0, self.np_random.integers(2, size=(2, self.size), dtype=np.int8)
        return self.observe(), {}

    def observe(self):
        return {"observation": self.bits.copy(), "achieved_goal": self.bits.copy(), "desired_goal": self.goal}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps, is_there, crashes = (
            self.steps + 1,
            bool((self.bits == self.goal).all()),
            action == self.crash,
        )
        terminated = bool(crashes or (is_there and self.ends_at_goal))
        reward = is_there - 1.0 - 10 * crashes
        return self.observe(), reward, terminated, self.steps == self.size, {"is_success": is_there}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) - 1.0


class Rooms(gymnasium.Env):
    """The next of two rooms is random, and room i forbids action i."""

    observation_space, action_space = spaces.Box(-1, 2, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(2)[::4]

    def step(self, action):
        room = self.np_random.integers(2)
        seen = np.float32([room + self.np_random.uniform(-0.1, 0.1)])
        return seen, 0.0, False, False, {"action_mask": np.arange(3) != room}


class Doors(gymnasium.Env):
    """Two rooms in a row, with four doors each. Door k pays k, but only two are open in a room.

    The open doors depend on the room, or with `shuffled` are drawn afresh and shown by the mask alone.
    """

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(4, start=1)

    def __init__(self, shuffled=False):
        self.shuffled = shuffled
        self.closed_doors_tried = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = 0
        return self.room, self.open_doors()

    def step(self, action):
        self.closed_doors_tried += not self.mask[action - 1]
        self.room += 1
        return self.room, float(action) - 5, self.room == 2, False, self.open_doors()

    def open_doors(self):
        self.mask = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]][self.room], np.int8)
        if self.shuffled:
            self.np_random.shuffle(self.mask)
        return {"action_mask": self.mask}


class Walk(gymnasium.Env):
    """A noisy walk along a strip, seen as an image and a position. It uses everything a checkpoint holds.

    `noise` says where its randomness comes from.
    """

    observation_space = spaces.Dict(view=spaces.Box(0, 255, (5, 6), np.uint8), x=spaces.Box(0, 5, (1,)))

    def __init__(self, continuous=False, noise="np_random", length=7):
        self.action_space = ONE_TORQUE if continuous else spaces.Discrete(3, start=-1)
        self.noise, self.length = noise, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None or not hasattr(self, "own"):
            self.own = {"legacy": np.random.RandomState(seed), "in a list": [random.Random(seed)]}
        self.x, self.steps = 5 * self.draw(), 0
        return self.observe()

    def step(self, action):
        self.x = float(np.clip(self.x + np.sum(action) + self.draw() - 0.5, 0, 5))
        self.steps += 1
        observation, info = self.observe()
        return observation, self.x, False, self.steps == self.length, info

    def draw(self):
        return {
            "np_random": self.np_random.random,
            "own legacy": self.own["legacy"].random,
            "own in a list": self.own["in a list"][0].random,
            "numpy": np.random.random,
            "random": random.random,
            "torch": lambda: torch.rand(()).item(),
        }[self.noise]()

    def observe(self):
        view = np.zeros((5, 6), np.uint8)
        view[:, round(self.x)] = 200
        mask = np.array([self.x > 1, True, self.x < 4])
        return {"view": view, "x": np.array([self.x], np.float32)}, {"action_mask": mask}


def discrete_walk(env):
    """A `Walk`, seen as its nearest whole position. Any other env is left as it is."""
    if not isinstance(env.unwrapped, Walk):
        return env
    space = spaces.Dict(x=spaces.Discrete(6))
    return gymnasium.wrappers.TransformObservation(env, lambda seen: {"x": seen["x"].round()[0]}, space)


class Faulty(gymnasium.Wrapper):
    """From its `at`-th step on, passes what `step` returns through `spoil`."""

    def __init__(self, env, at, spoil):
        super().__init__(env)
        self.at, self.spoil, self.steps = at, spoil, 0

    def step(self, action):
        self.steps += 1
        result = self.env.step(action)
        return self.spoil(*result) if self.steps >= self.at else result


def signal_at(env, step, number=signal.SIGINT):
    """`env`, which sends the process a signal once, during its `step`-th step."""

    calls = itertools.count(1)

    def send(*result):
        if next(calls) == step:
            os.kill(os.getpid(), number)
        return result

    return Faulty(env, 0, send)


def filmed_walk():
    """Stacks of frames that are large enough to be stored once."""
    space = spaces.Box(0, 255, (24, 24), np.uint8)
    env = gymnasium.wrappers.TransformObservation(
        Walk(), lambda seen: np.resize(seen["view"], space.shape), space
    )
    return gymnasium.wrappers.FrameStackObservation(env, 2)


gymnasium.register("FilmedWalk-v0", filmed_walk)
gymnasium.register("Walk-v0", entry_point=Walk)
gymnasium.register("Rooms-v0", Rooms, max_episode_steps=10)


class Drift(gymnasium.Env):
    """The first feature is a position, which actions push. The next `noisy` are noise, and the rest are 0.

    Each step pays `offset`, plus how far the position is past `edge`. The twentieth is the last.
    """

    def __init__(self, features=2, noisy=1, motors=0, dtype="float32", offset=0.0, edge=-1.0, ends=False):
        self.observation_space = spaces.Box(-9, 9, (features,), np.dtype(dtype))
        self.action_space = spaces.Box(-1, 1, (motors,)) if motors else spaces.Discrete(3, start=-1)
        self.noisy, self.offset, self.edge, self.ends = noisy, offset, edge, ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(-1, 1), 0
        return self.observe(), {}

    def step(self, action):
        self.x, self.steps = self.x + 0.2 * float(np.mean(action)), self.steps + 1
        is_last = self.steps == 20
        reward = self.offset + max(0.0, self.x - self.edge)
        return self.observe(), reward, is_last and self.ends, is_last and not self.ends, {}

    def observe(self):
        seen = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        seen[: 1 + self.noisy] = self.x, *self.np_random.uniform(-1, 1, self.noisy)
        return seen


def dials():
    """More observations than are made one-hot, and more actions than are listed one by one."""
    answers = [[cue] * 4 for cue in range(3)]
    env = Cue(
        spaces.Discrete(1_100), lambda cue, rng: 500 * cue, spaces.MultiDiscrete([6] * 4), answers, True
    )
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward - 0.1 * env.cue)


gymnasium.register("Drift-v0", Drift)
gymnasium.register("Dials-v0", dials, max_episode_steps=10)
gymnasium.register("Bits-v0", Bits)
