"""Speed beside Stable-Baselines3, on one thread: `python benchmarks/speed.py`. It needs a quiet machine.

The two take turns, so that a slow spell of the machine falls on both. Both log to TensorBoard.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import torch
from stable_baselines3 import DQN, TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import mex_torch

WARM_UP, UNTIMED = 200, 400  # steps. Recording and compiling fall between the two
GOAL, EVALUATE_EVERY, MOST_STEPS = 475, 1_000, 50_000

# RL Baselines3 Zoo's settings for CartPole-v1.
ZOO = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1_000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}


class Work(NamedTuple):
    rival: type[DQN] | type[TD3]
    width: int  # of two layers, and of the batch
    steps: int  # that are timed
    forms: tuple[tuple[int, bool], ...]  # ours: the seeds in the process, and whether it is compiled


WORK = {
    "CartPole-v1": Work(DQN, 64, 2_500, ((1, False), (1, True))),
    "Pendulum-v1": Work(TD3, 64, 1_500, ((1, False), (1, True))),
    "HalfCheetah-v5": Work(TD3, 256, 400, ((1, False), (1, True))),
}


def their_speed(env: str, work: Work, seed: int, device: str, folder: str) -> float:
    model = work.rival(
        "MlpPolicy",
        env,
        learning_starts=WARM_UP,
        batch_size=work.width,
        train_freq=1,
        gradient_steps=1,
        policy_kwargs={"net_arch": [work.width] * 2},
        tensorboard_log=folder,
        seed=seed,
        device=device,
    )
    model.learn(UNTIMED)
    start = time.perf_counter()
    model.learn(work.steps, reset_num_timesteps=False)
    return work.steps / (time.perf_counter() - start)


def our_speed(env: str, work: Work, seeds: range, compiled: bool, device: str, folder: str) -> float:
    """In all seeds' steps a second."""
    times: dict[int, float] = {}

    settings = {"env": env, "steps": UNTIMED + work.steps, "eval_episodes": 1, "compile": compiled}
    settings |= {"hidden": [work.width] * 2, "batch_size": work.width, "device": device}
    for seed in seeds:
        mex_torch.train(
            seed=seed,
            run_dir=tempfile.mkdtemp(dir=folder),
            quiet=True,
            callbacks=lambda event: times.setdefault(event.step, time.perf_counter()),
            **settings,
        )
    return len(seeds) * work.steps / (times[UNTIMED + work.steps] - times[UNTIMED])


def compare_speeds(env: str, seeds: list[int], device: str, folder: str) -> None:
    work, speeds = WORK[env], []
    for seed in seeds:
        theirs = their_speed(env, work, seed, device, folder)
        ours = (
            our_speed(env, work, range(seed, seed + count), form, device, folder)
            for count, form in work.forms
        )
        speeds.append([theirs, *ours])
    rival, *columns = zip(*speeds, strict=True)
    for (count, compiled), ours in zip(work.forms, columns, strict=True):
        ratios = [mine / theirs for mine, theirs in zip(ours, rival, strict=True)]
        medians = (f"{statistics.median(each):,.0f}" for each in (rival, ours))
        print("|", " | ".join([env, str(count), str(compiled), *medians, each_of(ratios)]), "|", flush=True)


class Stopwatch:
    """Training time, without the evaluations, until one reaches the goal."""

    def __init__(self, seed: int) -> None:
        self._env = Monitor(gymnasium.make("CartPole-v1"))
        self._env.reset(seed=seed)
        self._zero, self.seconds = time.perf_counter(), math.inf

    def is_done(self, step: int, policy: Callable[[], Any]) -> bool:
        if step % EVALUATE_EVERY == 0:
            paused = time.perf_counter()
            if evaluate_policy(policy(), self._env, n_eval_episodes=10)[0] >= GOAL:
                self.seconds = paused - self._zero
            self._zero += time.perf_counter() - paused
        return self.seconds < math.inf


def seconds_to_goal(seed: int, folder: str) -> tuple[float, float]:
    """Theirs and ours, each infinite if it is not reached."""
    theirs = Stopwatch(seed)
    model = DQN("MlpPolicy", "CartPole-v1", tensorboard_log=folder, seed=seed, device="cpu", **ZOO)
    model.learn(MOST_STEPS, lambda *_: not theirs.is_done(model.num_timesteps, lambda: model))
    ours = Stopwatch(seed)
    mex_torch.train(
        steps=MOST_STEPS,
        seed=seed,
        eval_every=0,
        run_dir=tempfile.mkdtemp(dir=folder),
        quiet=True,
        callbacks=lambda event: ours.is_done(event.step, event.policy) and event.stop(),
    )
    return theirs.seconds, ours.seconds


def each_of(values: Any) -> str:
    return f"**{statistics.median(values):.3g}** ({', '.join(f'{value:.3g}' for value in values)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*WORK, "goal"], default=[*WORK, "goal"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    parser.add_argument("--device", default="cpu", help="of both agents. The goal is always timed on the CPU")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Env | Seeds | Compiled | Their steps a second | Ours | Ratio |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for env in filter(WORK.get, arguments.parts):
            compare_speeds(env, arguments.seeds, arguments.device, folder)
        if "goal" in arguments.parts:
            theirs, ours = zip(*(seconds_to_goal(seed, folder) for seed in arguments.seeds), strict=True)
            print(f"\nSeconds to {GOAL} on CartPole. DQN: {each_of(theirs)}. mex-mf: {each_of(ours)}.")


if __name__ == "__main__":
    main()
