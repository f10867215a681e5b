"""What lies between an observation and a hypothesis, so that no hypothesis class need know of images."""

import torch
from torch import Tensor, nn

from mex_torch.data.experience import Batch
from mex_torch.encoder import Encoder
from mex_torch.envs.observations import Observations
from mex_torch.networks import Average
from mex_torch.settings import Settings


class Perception(nn.Module):
    """The image encoder, which the rule trains along with the hypothesis. Without images it does nothing."""

    def __init__(self, observations: Observations, settings: Settings, generator: torch.Generator) -> None:
        super().__init__()
        self._features, self.has_images = observations.features, bool(observations.images)
        self.encoder = Encoder(observations.features, observations.images, settings.hidden[0], generator)
        self.average = Average(self.encoder.to(settings.device))

    def encode_batch(self, batch: Batch) -> Batch:
        if not self.has_images:
            return batch

        def starts() -> tuple[Tensor, Tensor | None]:
            observations, forbidden = batch.starts()
            return self.encoder(observations), forbidden

        if windows := batch.windows:
            encoded = self.encoder(windows.observation.flatten(end_dim=1)).unflatten(0, windows.records.shape)
            return batch._replace(
                observation=encoded[:, :-1][windows.scored],
                next_observation=encoded.detach()[:, 1:][windows.scored],
                starts=starts,
                windows=windows._replace(observation=encoded),
            )
        with torch.no_grad():
            following = self.encoder(batch.next_observation)
        return batch._replace(
            observation=self.encoder(batch.observation),
            next_observation=following,
            starts=starts,
            pixels=batch.observation[:, self._features :],
        )

    def upkeep(self, batch: Batch) -> Batch:
        """Follows a rule's step. Returns `batch` cut off from the encoder, which only the rule trains."""
        if not self.has_images:
            return batch
        self.average.update(self.encoder)
        return batch._replace(observation=batch.observation.detach())
