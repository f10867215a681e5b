"""A hypothesis and its rule, and the updates that fit them to the data."""

import copy
import math
from collections.abc import Hashable

import torch

from mex_torch.agents.mask_model import UPDATES_BETWEEN_FITS, MaskModel
from mex_torch.agents.perception import Perception
from mex_torch.data.experience import Batch, Experience
from mex_torch.errors import Diverged
from mex_torch.hypotheses.base import Hypothesis
from mex_torch.objective import Terms
from mex_torch.rules.base import Rule
from mex_torch.settings import Settings
from mex_torch.storage import State
from mex_torch.tape.replayer import Loan, Replayer

# Uniform actions and no updates, until the scales of observations and rewards mean something.
WARM_UP_STEPS = 200

# Values are of order 1 in their own units, so no healthy loss comes near this.
_DIVERGED_LOSS = 1e8
_UPDATES_BETWEEN_CHECKS = 100  # a check makes the CPU wait for the device


class Updater:
    def __init__(
        self,
        hypothesis: Hypothesis,
        rule: type[Rule],
        perception: Perception,
        experience: Experience,
        settings: Settings,
        generator: torch.Generator,
    ) -> None:
        self._new_rule, self._perception, self._experience = rule, perception, experience
        self._settings, self._generator = settings, generator
        self.count = self._checks = 0
        self.terms: Terms | None = None  # of the latest update
        self.mask_model: MaskModel | None = None
        self.adopt(hypothesis)

    def adopt(self, hypothesis: Hypothesis) -> None:
        self.hypothesis = hypothesis
        self._weights = [*self._perception.encoder.parameters(), *hypothesis.parameters()]
        self.rule = self._new_rule(self._weights, self._settings, self._generator)
        self.replayer = Replayer[tuple[Batch, Terms]](self._settings.compile)

    @property
    def is_due(self) -> bool:
        return self.count < int(
            (self._experience.replay.added - WARM_UP_STEPS) * self._settings.updates_per_step
        )

    @property
    def path(self) -> Hashable | None:
        """Of the next update, or None if it cannot be replayed. With images there would be little to gain."""
        # A subclass must opt in itself: a replay would silently freeze any Python state that it adds.
        path = self.hypothesis.update_path() if "update_path" in vars(type(self.hypothesis)) else None
        if path is None or not self.rule.is_steady or self._perception.has_images:
            return None
        return path, self._experience.form

    def catch_up(self) -> None:
        while self.is_due:
            self.update()
        if self.count // _UPDATES_BETWEEN_CHECKS > self._checks:
            self._checks = self.count // _UPDATES_BETWEEN_CHECKS
            self.check_health()

    def update(self) -> None:
        batch, (value, mean_loss, size) = self.replayer.call(self._ascend, self.path)
        self.terms = Terms(value, mean_loss, size if isinstance(size, int) else len(self._experience.replay))
        self.count += 1
        if batch.forbidden is not None and self.count % UPDATES_BETWEEN_FITS == 0:
            self._mask_model().fit(batch)

    def lend(self) -> Loan | None:
        """The tape of the next `update`, if that is due and can be replayed."""
        path = self.path if self.is_due else None
        return None if path is None else Loan((path, self.count), self.replayer.lend(self._ascend, path))

    def _ascend(self) -> tuple[Batch, Terms]:
        batch = self._perception.encode_batch(self._experience.sample(self._settings.batch_size))
        terms = self.hypothesis.terms(batch)
        self.rule.step(terms, lambda: self.hypothesis.excess(batch))
        batch = self._perception.upkeep(batch)
        self.hypothesis.upkeep(batch)
        return batch, Terms(terms.value.detach(), terms.mean_loss.detach(), terms.data_size)

    def _mask_model(self) -> MaskModel:
        sizes = self._perception.encoder.size, self._experience.replay.actions
        self.mask_model = self.mask_model or MaskModel(*sizes, self._settings, self._generator)
        return self.mask_model

    def check_health(self) -> None:
        loss_is_sane = self.terms is None or self.terms.mean_loss.abs().max() < _DIVERGED_LOSS
        if not (loss_is_sane and all(math.isfinite(weights.detach().sum()) for weights in self._weights)):
            raise self.diverged()

    def diverged(self) -> Diverged:
        return Diverged(
            f"The loss diverged by step {self._experience.replay.added}. The last checkpoint is from before "
            "that. Start again with a lower --learning-rate, or a higher --eta."
        )

    def state_dict(self) -> State:
        return {
            "hypothesis": self.hypothesis.state_dict(),
            "rule": self.rule.state_dict(),
            "mask_model": self.mask_model.state_dict() if self.mask_model else None,
            "updates": self.count,
            "terms": self.terms._asdict() if self.terms else None,
        }

    def load_state_dict(self, state: State) -> None:
        self.hypothesis.load_state_dict(state["hypothesis"])
        self.rule.load_state_dict(state["rule"])
        if state["mask_model"]:
            self._mask_model().load_state_dict(state["mask_model"])
        self.count = state["updates"]
        self.terms = Terms(**copy.deepcopy(state["terms"])) if state["terms"] else None
