"""The copies in a vector env that the user has made."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from mex_torch import storage
from mex_torch.envs import vector
from mex_torch.envs.masks import MaskReader
from mex_torch.hypotheses.base import Spaces
from mex_torch.run.collect.action_log import ActionLog
from mex_torch.run.collect.copies import Moves, warn_of_new_episodes
from mex_torch.run.collect.driver import Seen, seen
from mex_torch.run.collect.player import Tally
from mex_torch.run.envs import Envs
from mex_torch.settings import Settings
from mex_torch.settings.seeds import split_seed
from mex_torch.spaces.outcomes import checked_reward
from mex_torch.storage import State

_LONGEST_REPLAY = 60  # seconds. A vector env cannot be anchored, so resuming plays the whole run again


class VectorCopies:
    """`Copies` for a vector env. An autoreset counts as a reset, so no transition crosses one."""

    def __init__(self, envs: Envs, spaces: Spaces, settings: Settings, resources: ExitStack) -> None:
        assert envs.vector is not None
        self._envs, self._vector, self._spaces, self._settings = envs, envs.vector, spaces, settings
        self._mode, self._masks = vector.autoreset_mode(self._vector), MaskReader(envs.training, settings)
        self._call = getattr(self._vector.unwrapped, "call", None) if self._masks.is_on else None
        if self._call and not all(self._call("has_wrapper_attr", "action_masks")):
            self._call = None
        self._round_dtype = np.dtype((spaces.actions.raw_dtype, (self._vector.num_envs,)))
        self._rounds, self._seconds = ActionLog(self._round_dtype), 0.0
        resources.callback(self._rounds.close)
        # For a copy that is being reset, and ignores it.
        self._idle = spaces.actions.raw(spaces.actions.sample(np.random.default_rng(0)))
        self._begun: dict[int, Seen] = {}  # first observations that came with the last step of an episode
        self.players = [Tally(settings.discount) for _ in range(self._vector.num_envs)]
        self._start(split_seed(settings.seed).env)

    def _start(self, seed: int) -> None:
        results, masks = vector.reset(self._vector, seed), self._method_masks()
        for player, (observation, info), mask in zip(self.players, results, masks, strict=True):
            player.begin(self._seen(observation, mask, info))

    def _method_masks(self) -> Any:
        return self._call("action_masks") if self._call else [None] * len(self.players)

    def _seen(self, observation: Any, method_mask: Any, info: dict[str, Any], *outcome: Any) -> Seen:
        mask = self._masks.read(observation, info)
        return seen(self._spaces, observation, method_mask if mask is None else mask, info, *outcome)

    def due(self) -> list[int]:
        over = [index for index, player in enumerate(self.players) if player.is_over]
        return over if over and self._mode != AutoresetMode.NEXT_STEP else list(range(len(self.players)))

    def play(self, moves: Moves, most_steps: int) -> Iterator[tuple[int, Seen]]:
        """All of `moves`, since a vector env cannot step fewer."""
        actions = [
            self._idle if (move := moves.get(index)) is None else move for index in range(len(self.players))
        ]
        start = time.perf_counter()
        is_reset = self._mode != AutoresetMode.NEXT_STEP and any(each.is_over for each in self.players)
        results = self._reset() if is_reset else self._step(actions)
        self._seconds += time.perf_counter() - start
        if self._seconds < _LONGEST_REPLAY:
            self._rounds.append(np.array(actions))
        else:
            self._rounds.clear()
        for index, result in results.items():
            player = self.players[index]
            player.begin(result) if player.is_over else player.add(result)
            yield index, result

    def _reset(self) -> dict[int, Seen]:
        if self._mode == AutoresetMode.SAME_STEP:
            begun, self._begun = self._begun, {}
            return begun
        results = vector.reset(self._vector, None, only=[each.is_over for each in self.players])
        masks = self._method_masks()
        return {index: self._seen(results[index][0], masks[index], results[index][1]) for index in self.due()}

    def _step(self, actions: list[Any]) -> dict[int, Seen]:
        results = vector.step(self._vector, [*map(self._spaces.actions.for_env, actions)])
        found, masks = {}, self._method_masks()
        for index, (observation, reward, terminated, truncated, info) in enumerate(results):
            mask = masks[index]
            if (terminated or truncated) and self._mode == AutoresetMode.SAME_STEP:
                self._begun[index] = self._seen(observation, mask, info)
                observation, mask, info = info["final_obs"], None, info.get("final_info", {})
            outcome = checked_reward(reward), bool(terminated), bool(truncated)
            found[index] = self._seen(observation, mask, info, *outcome)
        return found

    def _observations(self) -> bytes:
        return b"".join(each.observation.tobytes() for each in self.players)

    def state_dict(self) -> State:
        observations = storage.bytes_as_tensor(self._observations())
        return {"rounds": self._rounds.as_tensor(), "seconds": self._seconds, "observations": observations}

    def retrace(self, state: State) -> list[int]:
        rounds = np.frombuffer(state["rounds"].numpy().tobytes(), self._round_dtype)
        if state["seconds"] >= _LONGEST_REPLAY:
            warn_of_new_episodes(
                "Playing the vector env's steps again would take too long, unlike with --envs."
            )
        elif not len(rounds) or self._envs.vector_is_simulated():
            for actions in rounds:
                list(self.play(dict(enumerate(actions)), len(actions)))
            if self._observations() == state["observations"].numpy().tobytes():
                return []
            warn_of_new_episodes("The vector env did not retrace its steps.")
        self._seconds, self._begun = max(state["seconds"], _LONGEST_REPLAY), {}
        self._start(split_seed(self._settings.seed).env + int(1e6 * state["seconds"]))
        return list(range(len(self.players)))
