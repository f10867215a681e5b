"""The model-free hypothesis over histories: the same Q-function, on an LSTM's summary of them."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mex_torch.data.batch import Batch, Units, within_windows
from mex_torch.experience import Experience
from mex_torch.hypotheses.base import Choose, Hypothesis, Spaces, StartValues, View
from mex_torch.hypotheses.model_free import q_function
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.hypotheses.saved import SavedNetwork
from mex_torch.networks import MLP, Average
from mex_torch.networks.recurrence import Recurrence, as_previous
from mex_torch.objective import Terms
from mex_torch.rules.predictions import Layer, Predictions
from mex_torch.settings import Settings
from mex_torch.storage import State


class RecurrentQ(Hypothesis):
    """A recurrent Q-network. Its recurrent state is the LSTM's memory, and then the previous action."""

    # A batch of sequences is expensive, and its neighbouring steps say much the same.
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 256, "updates_per_step": 0.25}
    own_settings = ("sequence_length", *QFunction.own_settings)
    has_memory = is_pure = has_robust_units = True

    def __init__(self, spaces: Spaces, settings: Settings, generator: torch.Generator) -> None:
        self._actions = spaces.actions.size
        self.recurrence = Recurrence(
            spaces.features, self._actions, settings.hidden[0], settings.sequence_length, generator
        ).to(settings.device)
        self.average = Average(self.recurrence, settings)
        self.q = q_function(spaces._replace(features=self.recurrence.size), settings, generator)

    def parameters(self) -> Iterator[nn.Parameter]:
        return chain(self.recurrence.weights, self.q.parameters())

    def sample(self, experience: Experience, count: int) -> Iterator[Batch]:
        return self.q.sample(experience, count)

    def terms(self, batch: Batch) -> Terms:
        return self.q.terms(self._summarised(batch))

    def _summarised(self, batch: Batch) -> Batch:
        """With the summary of each history in place of its latest observation."""
        windows = batch.windows
        assert windows is not None
        previous = as_previous(windows.action, self._actions)
        previous[:, 0] *= ~windows.is_first[:, None]
        summary, _ = self.recurrence(windows.observation, previous, None)
        starts = batch.start_observation
        starts = None if starts is None else self._step(starts, None)[0]
        return within_windows(batch, summary)._replace(start_observation=starts)

    def excess(self, batch: Batch) -> Tensor:
        return self.q.excess(torch.no_grad()(self._summarised)(batch))

    def regularise(self, terms: Terms, batch: Batch) -> None:
        self.q.regularise(terms, batch)

    def upkeep(self, batch: Batch) -> None:
        self.q.upkeep(torch.no_grad()(self._summarised)(batch) if self.q.trains_actor(batch) else batch)
        self.average.update(self.recurrence.weights)

    def _step(self, observation: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """[batch, features] → the summary, and the LSTM's next memory."""
        sizes = [2 * self.recurrence.width, self._actions + 1]
        memory, previous = (
            observation.new_zeros(len(observation), sum(sizes)) if state is None else state
        ).split(sizes, 1)
        summary, memory = self.recurrence(observation[:, None], previous[:, None], memory)
        return summary[:, 0], memory

    def remember(self, view: View, action: Tensor) -> Tensor:
        previous = as_previous(action[None], self._actions)
        return torch.cat([self._step(view.features, view.memory)[1], previous], dim=1)

    def ignore_features(self, ignored: Tensor) -> None:
        self.q.ignore_features(pad(ignored, (self.recurrence.width, 0)))

    def acting_extras(self, experience: Experience, stream: int) -> Any:
        return self.q.acting_extras(experience, stream)

    def act(self, view: View) -> Tensor:
        return self.q.act(view._replace(features=self._step(view.features, view.memory)[0]))

    def action_noise(self, units: Units) -> float:
        return self.q.action_noise(units)

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:
        self.q.prepare(choose, new_episode, new_round)

    def start_values(self, view: View) -> StartValues:
        return self.q.start_values(view._replace(features=self._step(view.features, view.memory)[0]))

    def action_values(self, view: View, actions: Tensor) -> tuple[Tensor, Tensor]:
        return self.q.action_values(view._replace(features=self._step(view.features, None)[0]), actions)

    def predictions(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Predictions, Any]:
        previous = as_previous(torch.from_numpy(layer.action), self._actions).to(view.features)
        state = torch.cat([carried[torch.from_numpy(layer.origin)], previous], dim=1) if step else None
        summary, memory = self._step(view.features, state)
        return self.q.predictions(step, layer, view._replace(features=summary), None)[0], memory

    def policy_network(self) -> "RecurrentNetwork":
        return RecurrentNetwork(self.average.network.frozen_copy().cpu(), self.q.policy_network())


class RecurrentNetwork(SavedNetwork, kind="recurrent"):
    """What mex-rnn saves: a frozen `Recurrence`, and a network on its features."""

    def __init__(self, recurrence: Recurrence, network: MLP) -> None:
        self._recurrence = recurrence
        self._network = network

    @property
    def memory_size(self) -> int:
        return 2 * self._recurrence.width

    def modules(self) -> list[nn.Module]:
        return [self._recurrence, self._network]

    def step(
        self, records: np.ndarray, features: Tensor, previous: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        summary, memory = self._recurrence(features[:, None], previous[:, None], memory)
        return self._network(summary[:, 0])[0], memory

    def state_dict(self) -> State:
        return {
            "recurrence": dict(self._recurrence.state_dict()),
            "network": dict(self._network.state_dict()),
        }

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        weights = state["recurrence"]
        width = weights["lstm.weight_hh_l0"].shape[1]
        features = state["network"]["weight0"].shape[1] - width
        actions = weights["lstm.weight_ih_l0"].shape[1] - features - 1
        recurrence = Recurrence(features, actions, width, 1, torch.Generator())
        recurrence.load_state_dict(weights)
        return cls(recurrence.requires_grad_(False), MLP.from_state_dict(state["network"]))
