"""What the tests of tapes share, on the CPU and on a GPU."""

from mex_torch.run.lockstep import train_together

SMALL = {"hidden": [16, 16], "batch_size": 16, "eval_episodes": 1}
CASES = [
    ("CartPole-v1", {}),
    ("Pendulum-v1", {"updates_per_step": 1.5}),
    ("Taxi-v4", {"agent": "ps-mf", "members": 3, "replay_size": 220}),
    ("Pendulum-v1", {"agent": "ps-mf", "members": 2, "value_term": "authors", "dither": 0.1}),
]


def together(folder, seeds, **settings):
    endings = {}
    runs = {folder / str(seed): SMALL | settings | {"seed": seed} for seed in seeds}
    train_together(runs, lambda path, step: None, endings.__setitem__)
    return endings
