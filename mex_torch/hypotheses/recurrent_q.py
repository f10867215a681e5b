"""The model-free hypothesis over histories: the same Q-function, on an LSTM's summary of them."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from mex_torch.claims import Claims, Layer
from mex_torch.data.experience import Batch
from mex_torch.data.replay import Transition
from mex_torch.hypotheses.base import Choose, Hypothesis, Spaces, StartValues, View
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.networks import Average
from mex_torch.objective import Terms
from mex_torch.recurrence import Recurrence, RecurrentNetwork, as_previous
from mex_torch.settings import Settings
from mex_torch.storage import State


class RecurrentQ(Hypothesis):
    has_memory = True

    def __init__(
        self,
        spaces: Spaces,
        settings: Settings,
        generator: torch.Generator,
        q_function: Callable[[Spaces], QFunction],
    ) -> None:
        self._actions = spaces.actions.size
        self.recurrence = Recurrence(
            spaces.features, self._actions, settings.hidden[0], settings.sequence_length, generator
        ).to(settings.device)
        self.average = Average(self.recurrence)
        self.q = q_function(spaces._replace(features=self.recurrence.size))
        self._memory = torch.zeros(1, 2 * self.recurrence.width, device=settings.device)
        self._previous = torch.zeros(1, 1, self._actions + 1, device=settings.device)

    def parameters(self) -> Iterator[nn.Parameter]:
        return chain(self.recurrence.parameters(), self.q.parameters())

    def terms(self, batch: Batch) -> Terms:
        windows = batch.windows
        assert windows is not None
        previous = as_previous(windows.action, self._actions)
        previous[torch.from_numpy(windows.step[:, 0] == 0), 0] = 0
        summary, _ = self.recurrence(windows.observation, previous, None)

        def starts() -> tuple[Tensor, Tensor | None]:
            observation, forbidden = batch.starts()
            return self._at_start(observation), forbidden

        self._summarised = batch._replace(
            observation=summary[:, :-1][windows.scored],
            next_observation=summary.detach()[:, 1:][windows.scored],
            starts=starts,
        )
        return self.q.terms(self._summarised)

    def excess(self, batch: Batch) -> float:
        return self.q.excess(self._summarised)

    def upkeep(self, batch: Batch) -> None:
        self.q.upkeep(self._summarised._replace(observation=self._summarised.observation.detach()))
        self.average.update(self.recurrence)

    def act(self, view: View) -> Tensor:
        summary, self._memory = self.recurrence(view.features[None], self._previous, self._memory)
        return self.q.act(view._replace(features=summary[0]))

    def observe(self, transition: Transition, as_batch: Callable[[], Batch]) -> None:
        self._previous[0, 0] = as_previous(torch.tensor(transition.action), self._actions)

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:
        self.q.prepare(choose, new_episode, new_round)
        if new_episode:
            self._memory.zero_()
            self._previous.zero_()

    def start_values(self, view: View) -> StartValues:
        return self.q.start_values(view._replace(features=self._at_start(view.features)))

    def claims(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Claims, Any]:
        previous = as_previous(torch.from_numpy(layer.action), self._actions).to(view.features) * (step > 0)
        memory = carried[torch.from_numpy(layer.origin)] if step else None
        summary, memory = self.recurrence(view.features[:, None], previous[:, None], memory)
        return self.q.claims(step, layer, view._replace(features=summary[:, 0]), None)[0], memory

    def _at_start(self, observation: Tensor) -> Tensor:
        nothing = observation.new_zeros(len(observation), 1, self._actions + 1)
        return self.recurrence(observation[:, None], nothing, None)[0][:, 0]

    def policy_network(self) -> RecurrentNetwork:
        return RecurrentNetwork(self.average.network.frozen_copy().cpu(), self.q.policy_network())

    def state_dict(self) -> State:
        return super().state_dict() | {"memory": self._memory, "previous": self._previous}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._memory.copy_(state["memory"])
        self._previous.copy_(state["previous"])
