"""Stores a sample of each kind of file that a release writes: `python tests/store_samples.py`.

Run it once for each format, when that is about to be released.
"""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from helpers import TESTS
from tasks import Drift

import mex_torch
from mex_torch.cli import main
from mex_torch.storage import FORMAT_VERSION

SMALL = {"steps": 230, "hidden": [4], "batch_size": 8, "eval_every": 100, "eval_episodes": 2, "quiet": True}
PENDULUM = {"env": "Pendulum-v1", "horizon": 20}
LATENT = {"env": "mex/Tiger-v0", "latent_states": 3, "latent_members": 2}
RUNS = {
    "discrete": {"horizon": 20},
    "fine-tuned": {"init": "discrete"},
    "copies": {"envs": 2},
    "continuous-deadline": PENDULUM | {"wrappers": ["gymnasium.wrappers:TimeAwareObservation"]},
    "normalised": PENDULUM | {"wrappers": ["gymnasium.wrappers:NormalizeObservation"]},
    "factored-embedded": {"agent": "ps-mf", "env": "tasks:Dials-v0", "members": 2},
    "masked-wrapped": {"agent": "ucb-mf", "env": "tasks:Walk-v0", "replay_size": 150},
    "stacked-frames": {"env": "tasks:FilmedWalk-v0", "replay_size": 30},
    "pieces": {"env": "tasks:Drift-v0", "env_kwargs": {"features": 600, "dtype": "float64"}},
    "own-encoder": {"encoder": "torch.nn:Linear(4, 3)"},
    "logged": {"env": "tasks:Drift-v0", "data": "log.npz", "steps": 110},
    "hindsight": {"env": "tasks:Bits-v0"},
    "recurrent": {"agent": "mex-rnn", "sequence_length": 4},
    "model-networks": PENDULUM | {"agent": "mex-mb", "planning_steps": 1},
    "model-table-measured": {"agent": "mex-mb", "env": "mex/RiverSwim-v0", "measure": "regret"},
    "latent-states": LATENT | {"agent": "mex-pomdp"},
    "psr": LATENT | {"agent": "mex-psr"},
    "game-in-turns": {"env": "pettingzoo.classic.tictactoe.tictactoe:env"},
    "game-simultaneous": {"env": "mex/Heist-v0"},
}


def drifting_steps(count):
    env, rng = Drift(), np.random.default_rng(0)
    observation, _ = env.reset(seed=0)
    for action in rng.integers(-1, 2, count):
        following, reward, *ends, _ = env.step(action)
        yield observation, action, reward, following, *ends
        observation = env.reset()[0] if any(ends) else following


def interrupt(event):
    if event.step == 250:
        raise KeyboardInterrupt


def store(folder):
    folder.mkdir()  # a format's samples are never written twice
    os.chdir(folder)
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    np.savez("log.npz", **dict(zip(names, zip(*drifting_steps(100), strict=True), strict=True)))
    for name, settings in RUNS.items():
        mex_torch.train(run_dir=name, **SMALL | settings)
    Path("log.npz").unlink()
    with suppress(KeyboardInterrupt):
        mex_torch.train(run_dir="interrupted", callbacks=interrupt, **SMALL | {"steps": 400})
    mex_torch.load_agent("discrete").save("agent.pt")

    Path("sweep").mkdir()
    Path("sweep/suite.toml").write_bytes((folder.parent / "format2/sweep/suite.toml").read_bytes())
    main(["sweep", "--suite", "sweep/suite.toml", "--out", "sweep/out", "--quiet"])
    for lock in folder.rglob(".*"):
        lock.unlink()


if __name__ == "__main__":
    store(TESTS / f"stored_runs/format{FORMAT_VERSION}")
