"""From format 1 to format 2. Format 1 grew as it was written, so some of its files lack its later parts."""

import copy
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from mex_torch import storage
from mex_torch.data.frame_table import FrameTable, has_stacks
from mex_torch.hypotheses.continuous_q import action_gain
from mex_torch.settings.constants import QConfig
from mex_torch.spaces.actions import actions_from_layout
from mex_torch.spaces.observations import Observations
from mex_torch.storage import State

# Format 1's defaults, which it did not record.
_EVAL_MAX_STEPS, _CHANNELS = 2_000, (16, 32)
_FEATURE_RANGE, _FEATURE_LIMIT = 4.0, 1e4

_RENAMED = {
    r"kernels\.(\d+)$": r"convolutions.\1.weight",
    r"biases\.(\d+)$": r"convolutions.\1.bias",
    "input_weight$": "lstm.weight_ih_l0",
    "memory_weight$": "lstm.weight_hh_l0",
    r"^(network\.)?bias$": r"\1lstm.bias_ih_l0",
}
_HEADER_BYTES, _CHECKSUM_BYTES = 12, 4  # an event is its length, a checksum, its bytes and another checksum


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
        "format": 1,
        "steps_asked": config["steps"],
        "goal": "none",
        "solved": False,
        "task": task,
        "eval_episodes": len(stored["eval_returns"]),
        "eval_max_steps": limit,
        "eval_cut_at": limit,
        "best_cut_short": 0,
        "eval_info": {},
    }
    return added | stored


def evaluations(folder: Path, summary: State) -> list[tuple[int, float, int]] | None:
    """The step, return and cut episodes of each, for a finished run that has no evaluations.csv."""
    return _evaluations(folder, summary["steps"]) if summary["format"] == 1 else None


def _evaluations(folder: Path, last_step: int) -> list[tuple[int, float, int]]:
    """From the event files. TensorBoard's own reader takes a hundred times as long."""
    returns = dict[int, float]()
    for path in sorted(folder.glob("events.out.tfevents.*.mex-torch")):
        data, start = path.read_bytes(), _HEADER_BYTES
        while start < len(data):
            size = int.from_bytes(data[start - _HEADER_BYTES : start - _CHECKSUM_BYTES], "little")
            if b"eval/return" in (record := data[start : start + size]):
                with suppress(DecodeError):  # the last one may be cut short
                    event = Event.FromString(record)
                    for each in event.summary.value:
                        if each.tag == "eval/return":
                            returns[event.step] = each.simple_value
            start += size + _CHECKSUM_BYTES + _HEADER_BYTES
    return [(step, mean, 0) for step, mean in sorted(returns.items()) if step <= last_step]


def policy(state: State) -> State:
    """Its best score says nothing of how it was measured, so a resumed run measures it again."""
    state = _networks(state)
    state["encoder"] |= {"channels": _CHANNELS, "is_own": False}
    if "score" in state:
        state["score"] |= {"cut_short": 0, "measured_by": []}
    added: State = {"mask_key": None, "normalisers": [], "task": {}, "scale": _scale(state["scale"])}
    return state | added | {"observation_dtypes": None, "training": {"steps": 0, "longest_episode": 0}}


def _networks(state: Any) -> Any:
    """Convolutions and the LSTM are now torch's modules, and a counter is a buffer."""
    if not isinstance(state, dict):
        return state
    renamed = {}
    for key, value in state.items():
        for old, new in _RENAMED.items():
            key = re.sub(old, new, key) if isinstance(key, str) else key
        if isinstance(value, int) and str(key).endswith("_extra_state"):
            key, value = key.replace("_extra_state", "updates"), torch.tensor(float(value))
        renamed[key] = _networks(value)
        if str(key).endswith("lstm.bias_ih_l0"):
            renamed[key.replace("_ih_", "_hh_")] = torch.zeros_like(value)
    return renamed


def checkpoint(state: State, folder: Path) -> State:
    loop, old_agent = state["loop"], state["loop"]["agent"]
    actions, player = actions_from_layout(old_agent["spaces"][1]), loop.pop("player")
    played = [
        actions.decode(each) for each in np.frombuffer(player["actions"].numpy().tobytes(), actions.dtype)
    ]
    anchor = player["randomness_at_reset"] and {"randomness": player["randomness_at_reset"], "carried": {}}
    player |= {"anchor": anchor, "latest": anchor, "is_over": False, "lasting": None}
    player["actions"] = storage.bytes_as_tensor(np.array(played, actions.raw_dtype.base).tobytes())
    unplayed = loop.pop("unplayed_action")
    loop |= {
        "copies": {"players": [player], "trial_seconds": []},
        "moves": {}
        if unplayed is None
        else {0: storage.bytes_as_tensor(actions.raw(unplayed.numpy()).tobytes())},
        "played": [],
        "predicted": {0: loop["predicted"]},
    }
    loop |= {"longest_episode": 0, "probe": loop.get("meter"), "agent": _agent(old_agent, loop["episodes"])}
    # The step's own evaluation follows its checkpoint. A finished run's is put back from its summary.
    rows = _evaluations(folder, loop["steps"] - (not state["evaluation"]))
    lines = [f"{number},{step},{mean},{cut}\n" for number, (step, mean, cut) in enumerate(rows, 1)]
    logs = {
        "evaluations.csv": storage.bytes_as_tensor(
            "".join(["evaluation,step,return,cut_short\n", *lines]).encode()
        )
    }
    added: State = {
        "bad_episodes": 0,
        "task": {},
        "logs": logs,
        "evaluations": len(rows),
        "figures": 0,
        "waiting": [],
        "normalisers": [],
    }
    return added | state


def _agent(old: State, episodes: int) -> State:
    episodes, _, _, h = old.get("rounds", {}).get("counts", [episodes, 0, 0, 0])
    observations = Observations(old["spaces"][0])
    hypothesis, memory = _networks(old["hypothesis"]), None
    if "previous" in hypothesis:
        memory = torch.cat([hypothesis.pop("memory"), hypothesis.pop("previous")[0]], dim=1)
    if "counts" in hypothesis:
        hypothesis["counts"]["one_hot"], hypothesis["counts"]["overflowed"], _ = hypothesis["counts"].pop(
            "flags"
        )
    if "alphabet" in hypothesis:
        (_, *lengths), history = hypothesis["episodes"]["lengths"], hypothesis.pop("episodes")["history"]
        hypothesis["lengths"] = dict(zip(("longest", "longest_cut", "shortest"), lengths, strict=True))
        memory = torch.tensor(history) if history else None
    optimiser = dict(old["rule"])
    constraint = zip(("log_multiplier", "excess", "updates"), optimiser.pop("constraint", ()), strict=False)
    if q_function := q_function_in(hypothesis):
        _keep_plain_heads(q_function, hypothesis.get("planner_optimiser", optimiser))
    return old | {
        "observations": old["spaces"][0],
        "actions": old["spaces"][1],
        "perception": _networks(old["perception"]),
        "handovers": old.get("successions", 0),
        "hypothesis": hypothesis,
        "optimiser": {name: _interleaved(each, old["perception"]) for name, each in optimiser.items()},
        "rule": dict(constraint),
        "experience": _experience(old["experience"], episodes, observations),
        "memories": {} if memory is None else {0: memory},
        "exploration_step": h,
        "acted_under": {},
        "schedule": {"search_updates": 0.0, "episodes": {0: episodes}},
        "observation_dtypes": None,
        "countable": observations.distinct,
        "time_limit": None,
    }


def q_function_in(hypothesis: State) -> State | None:
    part: State = hypothesis.get("q") or hypothesis.get("planner") or hypothesis
    return part if {"online", "target", "average"} <= part.keys() else None


def _keep_plain_heads(q_function: State, optimiser: State) -> None:
    """Each network had an optimistic and a plain head. The plain one becomes Q, and D starts afresh."""
    is_continuous = "actor" in q_function
    count = len([name for name in q_function["online"] if name.startswith(("weight", "bias"))])

    def plain(tensors: list[torch.Tensor], members: int) -> list[torch.Tensor]:
        *hidden, weight, bias = (each[:members] for each in tensors)
        return [*hidden, *(each[..., each.shape[-1] // 2 :] for each in (weight, bias))]

    critics = 2 if is_continuous else 1
    for part, members in {"online": critics, "target": critics, "actor": 1, "average": 1}.items():
        if old := q_function.get(part):
            names = [name for name in old if "weight" in name or "bias" in name]
            kept = dict(zip(names, plain([old[name] for name in names], members), strict=True))
            q_function[part] = kept | {name: old[name] for name in old.keys() & {"updates"}}
    if is_continuous:
        actions = q_function["actor"][f"bias{count // 2 - 1}"].shape[-1]
        gain = action_gain(q_function["actor"]["weight0"].shape[1], actions, QConfig())
        for part in ("online", "target"):
            q_function[part]["weight0"][:, -actions:] /= gain
    for moment in ("mean", "square"):
        optimiser[moment] = [*optimiser[moment][:-count], *plain(optimiser[moment][-count:], critics)]
        if is_continuous:
            q_function["actor_optimiser"][moment] = plain(q_function["actor_optimiser"][moment], 1)
    q_function |= dict.fromkeys(("optimism", "optimism_target", "optimistic_actor", "members", "reference"))


def _scale(old: State) -> State:
    """Features were scaled by their range, and clipped so far out that squashing there is the same."""
    mean, low, high, binary = (old["features"][name] for name in ("mean", "low", "high", "binary"))
    deviation = ((high - low) / _FEATURE_RANGE).masked_fill(binary, 0)
    statistics = torch.stack([mean.masked_fill(binary, 0), deviation, deviation, torch.zeros_like(mean)])
    return old | {"features": {"binary": binary, "statistics": statistics, "limit": _FEATURE_LIMIT}}


def _interleaved(by_parameter: list[torch.Tensor], perception: State) -> list[torch.Tensor]:
    """An image's kernels came before all of its biases, and now each is followed by its own."""
    names = [name for name in perception if name.startswith("encoder.")]

    def place(index: int) -> tuple[int, int, bool]:
        _, _, image, kind, *layer = names[index].split(".")
        return int(image), int(layer[0]) if layer else -1, kind in ("biases", "offset")

    return [by_parameter[index] for index in sorted(range(len(names)), key=place)] + by_parameter[
        len(names) :
    ]


def _as_frames(observations: Observations, old: State) -> State:
    """Each stack was stored whole. Rows keep their numbers, since the replay refers to them."""
    table, references = FrameTable(observations, len(old["rows"])), old["references"].tolist()
    rows = np.zeros(len(references), table.row_dtype)
    for index, (record, count) in enumerate(zip(old["rows"].numpy(), references, strict=True)):
        for _ in range(count):
            rows[index : index + 1] = table.hold_frames(np.frombuffer(record, observations.dtype), None)
    whole = {"rows": torch.from_numpy(rows.view(np.uint8).reshape(len(rows), rows.itemsize))}
    return table.state_dict() | old | whole


def _experience(old: State, episodes_ended: int, observations: Observations) -> State:
    """The replay did not record where episodes began, unless windows or groups needed that."""
    replay, values = copy.copy(old["replay"]), old["value_scale"]
    if has_stacks(observations):
        replay["observations"] = _as_frames(observations, replay["observations"])
    added, size = replay["added"], len(replay["state"])
    numbers = np.arange(added - size, added)
    slots, steps = numbers % max(1, size), 0 if old["episode_over"] else values["length"]
    state, following, terminated = (
        replay[name].numpy()[slots] for name in ("state", "next_state", "terminated")
    )
    step = np.zeros(size, np.int64)
    if old.get("windows"):
        step = old["windows"]["step"].numpy()[slots]
    elif groups := old.get("groups"):
        step = numbers - groups["first"].numpy()[groups["episode"].numpy()[slots] % len(groups["first"])]
    elif size:
        is_first = np.append(True, terminated[:-1] | (following[:-1] != state[1:])) | (
            numbers == added - steps
        )
        is_first[1:] &= numbers[1:] <= added - steps
        step = numbers - np.maximum.accumulate(numbers * is_first)
    begun, starts = episodes_ended + bool(steps), np.cumsum(step == 0)
    is_last = np.append(step[1:] == 0, not steps)[:size]
    columns = {"step": step, "episode": begun - 1 - starts[-1:] + starts, "truncated": is_last & ~terminated}
    replay |= {name: torch.from_numpy(column[np.argsort(slots)]) for name, column in columns.items()}
    episode = {
        "number": begun - 1,
        "steps": steps,
        "latest": added - 1,
        "running_return": values["running_sum"],
    }
    replay |= {
        "episodes_begun": begun,
        "longest_episode": values["longest"],
        "in_progress": {0: episode} if steps else {},
    }
    # The unit stays as the networks knew it, until the data show that it was an outlier's.
    rewards, unit = np.append(replay["reward"].numpy(), 0), values["largest_size"]
    robust = values | {"offset": 0.0, "unit": unit, "knee": unit}
    robust |= {"lowest": float(rewards.min()), "highest": float(rewards.max()), "was_truncated": True}
    robust["highest_ongoing"] = float(replay["reward"][~replay["terminated"]].numpy().max(initial=0))
    robust["largest_two"] = np.sort(np.append(abs(rewards), 0))[-2:].tolist()
    robust["shortest"] = int(step[terminated].min()) + 1 if terminated.any() else math.inf
    return old | {
        "replay": replay,
        "counted": added,
        "has_inherited": False,
        "logged": 0,
        "is_one_hot": bool(old["observation_scale"]["features"]["binary"].all()),
        "observation_scale": _scale(old["observation_scale"]),
        "robust_scale": robust,
    }
