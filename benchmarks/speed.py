"""Steps a second of our agents, SBX's and Stable-Baselines3's. All log to TensorBoard."""

import tempfile
import time
from importlib import import_module
from typing import Any

import torch
from scoring import train

_WARM_UP = 200


def ours(seed: int, untimed: int, timed: int, **settings: Any) -> float:
    """Compiling and the first, short bursts fall in the `untimed` steps."""
    steps, times = untimed + timed, []

    def note_time(event: Any) -> None:
        if event.step in (untimed, steps):
            times.append(time.perf_counter())

    train(steps=steps, seed=seed, eval_episodes=1, callbacks=note_time, **settings)
    return timed / (times[1] - times[0])


def theirs(
    seed: int, library: str, algorithm: str, burst: int, env: str, width: int, untimed: int, timed: int
) -> float:
    """It makes `burst` updates after every `burst` steps. `width` is also the size of a batch."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        model = getattr(import_module(library), algorithm)(
            "MlpPolicy",
            env,
            learning_starts=_WARM_UP,
            batch_size=width,
            train_freq=burst,
            gradient_steps=burst,
            policy_kwargs={"net_arch": [width] * 2},
            tensorboard_log=folder,
            seed=seed,
            device="cpu",
        )
        model.learn(untimed)
        start = time.perf_counter()
        model.learn(timed, reset_num_timesteps=False)
        return timed / (time.perf_counter() - start)
