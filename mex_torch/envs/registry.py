"""The `mex/` ids. Entry points are names, so that registering imports no env."""

import gymnasium
from gymnasium.envs.registration import EnvSpec

MODEL_FILES = (".pomdp", ".mdp")  # an env with such a name is mex/POMDP-v0, on that file

_FINITE_HORIZON = {
    "sampled": {"POMDP": "POMDPEnv", "PSR": "PSREnv"},
    "tasks.pomdps": {
        name: name for name in ("Tiger", "Lock", "TMaze", "Revealing", "Decodable", "LatentMDP", "LowRank")
    },
    "tasks.mdps": {name: name for name in ("RiverSwim", "LinearMDP")},
}

# From the model-free code of the MEX paper's authors, in which a fall ends nothing.
_SPARSE_VELOCITY = {
    "HalfCheetah": {"velocity": 1.5, "radius": 0.6, "cost": 0.05},
    "Hopper": {"velocity": 1.5, "radius": 0.6, "cost": 0.05, "terminate_when_unhealthy": False},
    "Walker2d": {"velocity": 1.0, "radius": 0.5, "cost": 0.001, "terminate_when_unhealthy": False},
}


def register() -> None:
    gymnasium.register("mex/DeepSea-v0", "mex_torch.envs.tasks.deep_sea:DeepSea")
    gymnasium.register("mex/SwingUp-v0", "mex_torch.envs.tasks.swing_up:SwingUp", max_episode_steps=200)
    gymnasium.register("mex/Maze-v0", "mex_torch.envs.tasks.maze:Maze", max_episode_steps=200)
    gymnasium.register(
        "mex/HiddenDoor-v0", "mex_torch.envs.tasks.hidden_door:HiddenDoor", max_episode_steps=100
    )
    for name, function in ("Soccer", "soccer"), ("Heist", "heist"), ("MatrixGame", "matrix_game"):
        gymnasium.register(f"mex/{name}-v0", f"mex_torch.envs.tasks.games:{function}")
    for module, classes in _FINITE_HORIZON.items():
        for name, env_class in classes.items():
            gymnasium.register(f"mex/{name}-v0", f"mex_torch.envs.{module}:{env_class}")
    for body, task in _SPARSE_VELOCITY.items():
        gymnasium.register(
            f"mex/Sparse{body}-v0",
            "mex_torch.envs.tasks.sparse_velocity:make",
            max_episode_steps=1_000,
            kwargs={"body": f"{body}-v5", **task},
        )


def is_model_file(name: str) -> bool:
    return name.lower().endswith(MODEL_FILES)


def find_spec(env_id: str) -> EnvSpec | None:
    return gymnasium.registry.get(env_id) or gymnasium.registry.get(f"{env_id}-v0")


def takes_horizon(env_id: str) -> bool:
    """Whether it is one of ours that is built for its horizon."""
    spec = find_spec(env_id)
    modules = tuple(f"mex_torch.envs.{module}:" for module in _FINITE_HORIZON)
    return spec is not None and str(spec.entry_point).startswith(modules)
