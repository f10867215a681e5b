"""The distinct observations and rewards of a discrete task, numbered as they are met."""

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.keys import key_of, keys_as_tensor, keys_from_tensor
from mex_torch.data.replay import Transition
from mex_torch.errors import MexError
from mex_torch.saving import Saved
from mex_torch.storage import State

END = 0  # the symbol that follows when an episode terminates
MAX_REWARDS = 8


def _with_bounded_penalties(rewards: list[float], steps: int) -> list[float]:
    """Scales down any penalties that outweigh `steps` of the other rewards, until they just match them.

    A learned chance is never quite zero, so a larger penalty would make every action look fatal.
    """
    usual = max([0.0, *rewards])
    for size in sorted(-reward for reward in rewards if reward < 0):
        if size > steps * usual > 0:
            return [reward * steps * usual / size if reward <= -size else reward for reward in rewards]
        usual = max(usual, size)
    return rewards


class Alphabet(Saved):
    """Numbers for observations and rewards, with counts of how episodes start and end."""

    saved = ("starts", "_allowed", "_endings", "_rewards")

    def __init__(self, observations: int, actions: int) -> None:
        self.symbol_of: dict[bytes, int] = {}
        self.starts = torch.zeros(1 + observations)  # how many episodes began with each symbol
        self._allowed = torch.zeros(1 + observations, actions, dtype=torch.bool)
        # By action and next symbol, before the horizon: how often the episode ended, less how often not.
        self._endings = torch.zeros(actions, 1 + observations)
        self._rewards: list[float] = []

    def __len__(self) -> int:
        return 1 + len(self.symbol_of)

    def add(self, transition: Transition, begins_episode: bool) -> None:
        symbol = self._meet(transition.observation)
        self._meet(transition.next_observation)
        self.starts[symbol] += begins_episode
        self._allowed[symbol] |= True if transition.forbidden is None else torch.tensor(~transition.forbidden)
        self._note_reward(transition.reward)

    def count_ending(self, transition: Transition) -> None:
        """For a transition that came before the horizon."""
        place = int(transition.action), self._meet(transition.next_observation)
        self._endings[place] += 1 if transition.terminated else -1

    def usually_ends(self, action: Tensor, symbol: Tensor) -> Tensor:
        return self._endings[action, symbol] > 0

    def _meet(self, observation: np.ndarray) -> int:
        key = key_of(observation["features"][0])
        if key not in self.symbol_of and len(self) == len(self.starts):
            raise MexError(
                "The env has given more distinct observations than its space holds. Fix the space."
            )
        return self.symbol_of.setdefault(key, len(self))

    def _note_reward(self, reward: float) -> None:
        """Once the list is full, only a new extreme enters it, in place of the old one."""
        known = self._rewards
        if len(known) < MAX_REWARDS:
            known += [reward] * (reward not in known)
        elif not min(known) <= reward <= max(known):
            known[known.index(max(known) if reward > max(known) else min(known))] = reward

    @property
    def reward_count(self) -> int:
        return len(self._rewards)

    def rewards(self, horizon: int) -> tuple[Tensor, float]:
        """By number, and their unit: the largest size."""
        known = _with_bounded_penalties(self._rewards, steps=horizon * int(self.starts.sum()))
        size = max(map(abs, known), default=0.0) or 1.0
        return torch.tensor([reward / size for reward in known]), size

    def allowed(self) -> Tensor:
        """[symbols, actions]: by any mask so far, or all of them where none has been seen."""
        allowed = self._allowed[: len(self)]
        return allowed | ~allowed.any(dim=1, keepdim=True)

    def symbols(self, records: np.ndarray) -> Tensor:
        flat = records["features"].reshape(records.size, -1)
        return torch.tensor([self.symbol_of[key_of(features)] for features in flat]).view(records.shape)

    def reward_numbers(self, rewards: np.ndarray, generator: torch.Generator) -> Tensor:
        """A reward that is not in the list is rounded at random to a neighbour, which keeps its mean."""
        order = np.argsort(self._rewards)
        place = np.interp(rewards, np.array(self._rewards)[order], np.arange(len(order)))
        rounded = np.floor(place + torch.rand(rewards.shape, generator=generator).numpy()).astype(np.int64)
        return torch.from_numpy(order[rounded])

    def state_dict(self) -> State:
        return super().state_dict() | {"keys": keys_as_tensor(list(self.symbol_of))}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.symbol_of = {key: symbol for symbol, key in enumerate(keys_from_tensor(state["keys"]), 1)}
