"""The `--envs` copies of an env, which move in rounds."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import gymnasium

from mex_torch.envs.carried_state import CarriedState
from mex_torch.envs.randomness import PrivateGlobals
from mex_torch.errors import MexError
from mex_torch.hypotheses.base import Spaces
from mex_torch.run.collect.driver import Driver, Seen
from mex_torch.run.collect.player import Player
from mex_torch.run.collect.remote_driver import RemoteDriver
from mex_torch.run.envs import Envs
from mex_torch.settings import Settings
from mex_torch.settings.seeds import split_seed
from mex_torch.storage import State

Moves = dict[int, Any]  # by copy: a raw action, or None for a reset

_TRIAL_STEPS = 5  # which the first copy takes alone, to show how slow the env is
_SLOW_STEP = 1e-3  # seconds. A quicker one would gain less in a subprocess than the messages cost


class Copies:
    """Steps the copies. The first is in this process, and the others in subprocesses if it is slow."""

    def __init__(self, envs: Envs, spaces: Spaces, settings: Settings, resources: ExitStack) -> None:
        if settings.envs > 1 and envs.is_instance:
            raise _not_copyable()
        self._envs, self._spaces, self._settings, self._resources = (
            envs,
            spaces._replace(encoder=None),
            settings,
            resources,
        )
        self._seed = split_seed(settings.seed).env
        self._trial_seconds: list[float] = []
        self.players: list[Player] = []
        self._add([Driver(envs.training, envs.carried, spaces, settings, envs.is_instance)])

    def _add(self, drivers: Sequence[Driver | RemoteDriver]) -> None:
        players = [Player(driver, self._spaces, self._settings.discount) for driver in drivers]
        for index, player in enumerate(players, len(self.players)):
            self._resources.callback(player.played.close)
            player.driver.send("start", self._seed + index)
        for player in players:
            player.begin(player.driver.receive())
        self.players += players

    def _add_others(self) -> None:
        make = partial(
            _driver, self._envs.make, id(self._envs.training.unwrapped), self._spaces, self._settings
        )
        makers = {
            index: partial(make, (self._seed + index) % 2**32) for index in range(1, self._settings.envs)
        }
        started = self._in_subprocesses(makers) if statistics.median(self._trial_seconds) > _SLOW_STEP else {}
        keep = self._resources.enter_context
        self._add([started.get(index) or keep(closing(maker())) for index, maker in makers.items()])

    def _in_subprocesses(self, makers: Mapping[int, Callable[[], Driver]]) -> dict[int, RemoteDriver]:
        """Those that can be made there. A copy plays the same in any process."""
        drivers = {
            index: self._resources.enter_context(closing(RemoteDriver(maker, index, self._settings.wrappers)))
            for index, maker in makers.items()
        }
        failures = {
            index: failure for index, driver in drivers.items() if (failure := driver.failure_to_start())
        }
        for reason in set(failures.values()):
            warnings.warn(
                f"The env's copies take turns in this process, which is slower: {reason}", stacklevel=1
            )
        return {index: driver for index, driver in drivers.items() if index not in failures}

    def due(self) -> range:
        """The copies that move in the next round."""
        if len(self._trial_seconds) == _TRIAL_STEPS and len(self.players) < self._settings.envs:
            self._add_others()
        return range(len(self.players))

    def play(self, moves: Moves, most_steps: int) -> Iterator[tuple[int, Seen]]:
        """The first of `moves`, in order, up to that many actions."""
        sent = []
        for index, move in moves.items():
            if not most_steps:
                break
            most_steps -= move is not None
            self.players[index].send(move)
            sent.append((index, move))
        for index, move in sent:
            start = time.perf_counter()
            seen = self.players[index].receive(move)
            if len(self._trial_seconds) < _TRIAL_STEPS and move is not None and self._settings.envs > 1:
                self._trial_seconds.append(time.perf_counter() - start)
            yield index, seen

    def state_dict(self) -> State:
        return {"players": [each.state_dict() for each in self.players], "trial_seconds": self._trial_seconds}

    def retrace(self, state: State) -> list[int]:
        """Brings each copy back to where it was. Returns those that must go on from a new episode."""
        self._trial_seconds, may_replay = list(state["trial_seconds"]), not self._envs.is_instance
        if len(state["players"]) > 1:
            self._add_others()
        pairs = enumerate(zip(self.players, state["players"], strict=True))
        lost = [index for index, (player, stored) in pairs if not player.retrace(stored, may_replay)]
        if lost and may_replay:
            warn_of_new_episodes(
                "The env did not retrace its steps: its code has changed, or it has state that is not saved."
            )
        return lost


def warn_of_new_episodes(reason: str) -> None:
    warnings.warn(
        f"{reason} The run goes on from a new episode, and will differ from an unbroken one.", stacklevel=3
    )


def _driver(
    make: Callable[[], gymnasium.Env], first_id: int, spaces: Spaces, settings: Settings, seed: int
) -> Driver:
    env = make()
    if id(env.unwrapped) == first_id:
        raise _not_copyable()
    return Driver(env, CarriedState(env), spaces, settings, generators=PrivateGlobals(seed))


def _not_copyable() -> MexError:
    return MexError("--envs needs an id, or a class or function that makes a new env each time.")
