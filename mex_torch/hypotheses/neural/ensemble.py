"""Probabilistic networks for what follows an action: the next state, the reward and the episode's end.

Like a Q-network, the model has an optimistic and a plain head. Each is a whole model; V reads only the first.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mex_torch.data.batch import Batch
from mex_torch.hypotheses.base import Spaces
from mex_torch.hypotheses.bellman import HEADS, PLAIN, as_value
from mex_torch.hypotheses.neural.forecast import Forecast
from mex_torch.networks import MLP, action_features
from mex_torch.settings import Settings

_SMALLEST_CHANGE = 1e-3


class Ensemble(nn.Module):
    """Dynamics networks, each a Gaussian over the change of state, and networks for rewards and ends."""

    typical_change: Tensor
    calibrations: Tensor

    def __init__(self, spaces: Spaces, settings: Settings, generator: torch.Generator) -> None:
        super().__init__()
        self._actions = spaces.actions.size
        self._config = settings
        widths = [spaces.features + self._actions, *settings.hidden]
        maskable = self._actions if spaces.actions.takes_masks else 0
        self.dynamics = MLP(
            [*widths, 2 * HEADS * spaces.features], settings.model_members, generator, settings
        )
        # For each head, one network for the reward and one for the end and the mask. In a shared trunk,
        # the sharpest likelihood would dominate the others.
        self.outcomes = MLP([*widths, 2 + maskable], 2 * HEADS, generator, settings)
        self.register_buffer("typical_change", torch.ones(spaces.features))
        self.register_buffer("calibrations", torch.zeros(()))

    @torch.no_grad()
    def calibrate(self, batch: Batch) -> None:
        """Follow how much each feature changes in a step, which is the unit of the dynamics' outputs."""
        self.calibrations += 1
        goes_on = (batch.discount > 0).float()  # an episode's last observation may be anything
        rate = goes_on.amax() / self.calibrations.clamp(max=self._config.model_calibration)
        squares = goes_on[:, None] * (batch.next_observation - batch.observation).square()
        square = squares.sum(dim=0) / goes_on.sum().clamp(min=1)
        self.typical_change.copy_(
            self.typical_change.square().lerp(square, rate).sqrt().clamp(min=_SMALLEST_CHANGE)
        )

    def forward(self, batch: Batch) -> Forecast:
        """What follows the observations and actions of `batch`."""
        config = self._config
        inputs = torch.cat([batch.observation, action_features(batch.action, self._actions)], dim=1)
        # A gradient from the dynamics to an encoder would cause representation collapse.
        dynamics = self.dynamics(inputs.detach() if batch.unencoded is not None else inputs)
        change, unbounded = dynamics.unflatten(-1, (2, HEADS, -1)).unbind(dim=2)
        rewards, ends = self.outcomes(inputs).permute(2, 1, 0).split(HEADS, dim=2)
        return Forecast(
            batch=batch,
            config=config,
            typical_change=self.typical_change,
            change=change,
            log_deviation=config.model_lowest_log_deviation
            + config.model_log_deviation_range * unbounded.sigmoid(),
            # Fine enough for a step's share of a value unit, and the sinh reaches a whole one.
            reward=as_value(rewards[0], 1 / batch.units.horizon),
            last_reward=as_value(ends[0], 1.0),
            end_logit=config.model_logit_gain * ends[1].contiguous(),
            forbidden_logit=None if batch.forbidden is None else self._forbidden_logit,
        )

    def _forbidden_logit(self, state: Tensor) -> Tensor:
        """[batch, actions]. The plain head's network for ends gives it, when asked with no action."""
        return (
            self._config.model_logit_gain
            * self.outcomes(pad(state.detach(), (0, self._actions)))[HEADS + PLAIN, :, 2:]
        )
