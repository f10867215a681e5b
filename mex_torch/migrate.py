"""Bringing what earlier releases stored up to the current format. Nothing on disk is changed."""

from typing import Any

import gymnasium

State = dict[str, Any]

# Format 1's defaults, which its summaries do not record.
_EVAL_MAX_STEPS = 2_000


def tensor_file(state: State, kind: str, version: int) -> State:
    if version == 1:
        return _checkpoint_from_1(state) if kind == "checkpoint" else _policy_from_1(state)
    return state


def _policy_from_1(state: State) -> State:
    """Its best score says nothing of how it was measured, so a resumed run measures it again."""
    added: State = {"mask_key": None, "normalisers": [], "task": {}}
    added["training"] = {"steps": 0, "longest_episode": 0}
    if "score" in state:
        added["score"] = state["score"] | {"cut_short": 0, "measured_by": []}
    return state | added


def _checkpoint_from_1(state: State) -> State:
    loop, player = state["loop"], state["loop"]["player"]
    at_reset = player["randomness_at_reset"]
    anchor = at_reset and {"randomness": at_reset, "carried": {}}
    loop["player"] = player | {"anchor": anchor, "latest": anchor, "is_over": False, "lasting": None}
    loop["longest_episode"] = 0
    loop["agent"] = {"successions": 0, "rounds": {"counts": [0, 0, 0, 0]}} | loop["agent"]
    return {"bad_episodes": 0, "task": {}, "logs": {}, "waiting": [], "normalisers": []} | state


def summary(stored: State, config: State) -> State:
    """`config` holds the settings in the run's config.toml."""
    if "format" in stored:
        return stored
    spec, task = gymnasium.registry.get(config["env"].rpartition(":")[2]), {}
    own_limit = config["env_kwargs"].get("max_episode_steps", spec and spec.max_episode_steps)
    if config["horizon"] != "auto" and own_limit:  # a horizon could only shorten the env's own limit
        task["time limit"] = min(config["horizon"], own_limit)
    if any("NormalizeObservation" in each or "NormalizeReward" in each for each in config["wrappers"]):
        task["evaluation"] = "with running normalisers"  # its returns are on another scale
    limit = _EVAL_MAX_STEPS if config["eval_max_steps"] == "auto" else config["eval_max_steps"]
    added = {
        "steps_asked": config["steps"],
        "goal": "none",
        "solved": False,
        "task": task,
        "eval_episodes": len(stored["eval_returns"]),
        "eval_max_steps": limit,
        "eval_cut_at": limit,
        "best_cut_short": 0,
    }
    return added | stored
