"""MEX (Maximize to Explore) in PyTorch. Importing it registers the `mex/` environments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

from mex_torch.errors import MexError

if TYPE_CHECKING:
    from mex_torch.policy import load
    from mex_torch.run.training import train

__all__ = ["MexError", "load", "train"]

gymnasium.register("mex/DeepSea-v0", entry_point="mex_torch.envs.deep_sea:DeepSea")
for _name in ("POMDP", "PSR"):
    gymnasium.register(f"mex/{_name}-v0", entry_point=f"mex_torch.envs.sampled:{_name}Env")
for _name in ("Tiger", "Lock", "TMaze", "Revealing", "Decodable", "LatentMDP", "LowRank"):
    gymnasium.register(f"mex/{_name}-v0", entry_point=f"mex_torch.envs.pomdps:{_name}")
for _name in ("RiverSwim", "LinearMDP"):
    gymnasium.register(f"mex/{_name}-v0", entry_point=f"mex_torch.envs.mdps:{_name}")
gymnasium.register("mex/SwingUp-v0", entry_point="mex_torch.envs.swing_up:SwingUp", max_episode_steps=200)
for _name, _task in {
    "HalfCheetah": {"velocity": 1.5, "radius": 0.6, "cost": 0.05},
    "Hopper": {"velocity": 1.5, "radius": 0.6, "cost": 0.05, "terminate_when_unhealthy": False},
    "Walker2d": {"velocity": 1.0, "radius": 0.5, "cost": 0.001, "terminate_when_unhealthy": False},
}.items():
    gymnasium.register(
        f"mex/Sparse{_name}-v0",
        entry_point="mex_torch.envs.sparse_velocity:make",
        max_episode_steps=1_000,
        kwargs={"body": f"{_name}-v5", **_task},
    )

# Imported on first use, so that `--help` does not wait for torch.
_LAZY = {"load": "mex_torch.policy", "train": "mex_torch.run.training"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
