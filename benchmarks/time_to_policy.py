"""CPU seconds from the start of a process to a good policy: `python time_to_policy.py TASK CONTENDER SEED`.

Every contender is evaluated at the same steps, and that time is left out. All but RLtools log to TensorBoard.
The peers have the settings that RL Baselines3 Zoo 2.9 gives for the task, or else their defaults.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium
import numpy as np


class Task(NamedTuple):
    env: str
    goal: float
    every: int  # steps between evaluations
    episodes: int
    most_seconds: float


TASKS = {
    "CartPole": Task("CartPole-v1", 475, 1_024, 10, 60),
    "Pendulum": Task("Pendulum-v1", -200, 512, 10, 120),
    "LunarLander": Task("LunarLander-v3", 200, 4_096, 10, 200),
    "Hopper": Task("Hopper-v5", 2_500, 4_096, 5, 300),
}


def _falling(first: float) -> Callable[[float], float]:
    return lambda left: left * first


# By task and algorithm: the copies, the steps that schedules span, and the arguments.
ZOO: dict[tuple[str, str], tuple[int, int, dict[str, Any]]] = {
    ("CartPole", "DQN"): (
        1,
        50_000,
        {"gamma": 0.99, "policy_kwargs": {"net_arch": [256, 256]}}
        | {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1_000}
        | {"target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
        | {"exploration_fraction": 0.16, "exploration_final_eps": 0.04},
    ),
    ("CartPole", "PPO"): (
        8,
        100_000,
        {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {"learning_rate": _falling(1e-3), "clip_range": _falling(0.2)},
    ),
    ("Pendulum", "SAC"): (1, 20_000, {"learning_rate": 1e-3}),
    ("LunarLander", "PPO"): (
        16,
        1_000_000,
        {
            "n_steps": 1_024,
            "batch_size": 64,
            "gae_lambda": 0.98,
            "gamma": 0.999,
            "n_epochs": 4,
            "ent_coef": 0.01,
        },
    ),
    ("Hopper", "SAC"): (1, 1_000_000, {"learning_starts": 10_000}),
    ("Hopper", "PPO"): (
        1,
        1_000_000,
        {
            "batch_size": 32,
            "n_steps": 512,
            "gamma": 0.999,
            "learning_rate": 9.80828e-5,
            "ent_coef": 0.00229519,
        }
        | {"n_epochs": 5, "gae_lambda": 0.99, "max_grad_norm": 0.7, "vf_coef": 0.835671}
        | {"policy_kwargs": {"log_std_init": -2, "ortho_init": False, "net_arch": [256, 256]}},
    ),
}


def make(task: str) -> gymnasium.Env:
    return gymnasium.make(TASKS[task].env)


class Clock:
    """Stops at the first evaluation that reaches the goal, or when the time is up."""

    def __init__(self, task: str) -> None:
        self._task, self._env, self._evaluating, self._next = TASKS[task], make(task), 0.0, TASKS[task].every
        self.seconds = math.inf  # until the goal is reached

    def is_done(self, step: int, policy: Callable[[], Callable[[Any], Any]]) -> bool:
        if step < self._next:
            return False
        self._next, now, act, returns = step + self._task.every, time.process_time(), policy(), []
        for episode in range(self._task.episodes):
            (observation, _), total, is_over = self._env.reset(seed=1_000 + episode), 0.0, False
            while not is_over:
                observation, reward, terminated, truncated, _ = self._env.step(act(observation))
                total, is_over = total + float(reward), terminated or truncated
            returns.append(total)
        seconds = now - self._evaluating + sum(os.times()[2:4])  # a compiler is a child process
        self._evaluating += time.process_time() - now
        if np.mean(returns) >= self._task.goal:
            self.seconds = seconds
        return self.seconds < math.inf or seconds > self._task.most_seconds


def ours(task: str, seed: int, clock: Clock, folder: str) -> None:
    import mex_torch

    def watch(event: Any) -> None:
        def policy() -> Callable[[Any], Any]:
            snapshot = event.policy()
            return lambda observation: snapshot.predict(observation)[0]

        if clock.is_done(event.step, policy):
            event.stop()

    settings = {"seed": seed, "steps": 1_000_000, "eval_episodes": 0, "quiet": True}
    mex_torch.train(env=lambda: make(task), run_dir=folder, callbacks=watch, **settings)


def like_stable_baselines(
    task: str, seed: int, clock: Clock, folder: str, library: str, algorithm: str
) -> None:
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    copies, steps, arguments = ZOO[task, algorithm]
    env = make_vec_env(lambda: make(task), copies, seed)
    scale: Any = np.asarray
    if (task, algorithm) == ("Hopper", "PPO"):
        env = VecNormalize(env, gamma=arguments["gamma"])
        relu = import_module("flax.linen").relu if library == "sbx" else torch.nn.ReLU
        scale, arguments["policy_kwargs"]["activation_fn"] = env.normalize_obs, relu
    if (library, algorithm) == ("sbx", "SAC"):
        arguments |= {"train_freq": 64, "gradient_steps": 64}  # its fastest
    kind = getattr(import_module(library), algorithm)
    model = kind("MlpPolicy", env, seed=seed, device="cpu", tensorboard_log=folder, **arguments)

    def act(observation: Any) -> Any:
        return model.predict(scale(observation), deterministic=True)[0]

    model.learn(steps, callback=lambda *_: not clock.is_done(model.num_timesteps, lambda: act))


def rltools(task: str, seed: int, clock: Clock) -> None:
    from rltools import SAC

    def rescaled() -> gymnasium.Env:
        env = gymnasium.wrappers.RescaleAction(make(task), -1, 1)
        env.reset(seed=seed)
        return env

    state, step, high = SAC(rescaled, enable_evaluation=False).State(seed), 0, make(task).action_space.high
    while not (
        state.step() or clock.is_done(step := step + 1, lambda: lambda seen: high * state.action(seen))
    ):
        pass


def main(task: str, contender: str, seed: str) -> None:
    """`contender` is mex-torch, rltools, or such as sbx:SAC or stable_baselines3:PPO."""
    clock = Clock(task)
    with tempfile.TemporaryDirectory() as folder:
        if contender == "mex-torch":
            ours(task, int(seed), clock, folder)
        elif contender == "rltools":
            rltools(task, int(seed), clock)
        else:
            like_stable_baselines(task, int(seed), clock, folder, *contender.split(":"))
    print(clock.seconds)


def seconds(seed: int, task: str, contender: str, is_first_run: bool = False) -> float:
    """In a process of its own. Only our first run on a task pays for a build."""
    command = [sys.executable, __file__, task, contender, str(seed)]
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"XDG_CACHE_HOME": cache}
        if contender == "mex-torch" and not is_first_run:
            build = ["--env", TASKS[task].env, "--steps", "6000", "--run-dir", f"{cache}/run"]
            subprocess.check_output([sys.executable, "-m", "mex_torch", "train", *build], env=variables)
        if contender == "rltools":  # it builds C++ at first
            subprocess.check_output(command)
        return float(subprocess.check_output(command, env=variables, encoding="utf-8").splitlines()[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
