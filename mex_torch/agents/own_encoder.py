"""A user's `nn.Module` in place of our encoder."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from mex_torch import process
from mex_torch.agents.torch_state import plain_modes
from mex_torch.envs.importing import find_callable, wrapper_arguments
from mex_torch.envs.randomness import seeded_globals
from mex_torch.errors import MexError
from mex_torch.networks.mlp import Network
from mex_torch.settings import PYTHON_OBJECT
from mex_torch.spaces.observations import Observations
from mex_torch.storage import State

_Module = TypeVar("_Module", bound=nn.Module)


def encoder_setting(given: Any) -> Any:
    """What config.toml says of an encoder."""
    return PYTHON_OBJECT if callable(given) else given or ""


def make_encoder(given: Any, seed: int = 0) -> nn.Module | None:
    """From a module, a class or function that makes one, or MODULE:NAME(ARGUMENTS)."""
    if given is None or given == "":
        return None
    if given == PYTHON_OBJECT:
        raise MexError("This run's encoder was a Python object. Pass it again, with encoder= or --encoder.")
    if isinstance(given, nn.Module):
        return given
    # Under the lock, since a module draws its weights from the global generators.
    with process.LOCK, seeded_globals(seed), plain_modes():
        if isinstance(given, str):
            positional, keywords = wrapper_arguments(given)
            given = find_callable(given, "encoder")(*positional, **keywords)
        elif callable(given):
            given = given()
    if not isinstance(given, nn.Module):
        raise MexError(f"The encoder must be a torch.nn.Module, not {type(given).__name__}.")
    return given


def _copied(module: _Module) -> _Module:
    """With gradients on, the copy of a TorchScript module would pass its gradients to the original."""
    with torch.no_grad():
        twin = copy.deepcopy(module)
    for copied, own in zip(twin.parameters(), module.parameters(), strict=True):
        copied.requires_grad = own.requires_grad
    return twin


class OwnEncoder(Network):
    """It trains a float32 copy of `module`, always in evaluation mode so that updates can be repeated."""

    embedding = None

    def __init__(self, module: nn.Module, observations: Observations, seed: int = 0) -> None:
        super().__init__()
        self.module, self._observations = _copied(module).cpu().float().eval(), observations
        # A lazy module draws its weights at its first call.
        is_lazy = any(map(nn.parameter.is_lazy, self.parameters()))
        seeded: AbstractContextManager[None] = seeded_globals(seed) if is_lazy else nullcontext()
        try:
            with torch.no_grad(), process.LOCK, seeded:
                features = self(torch.zeros(2, observations.features + observations.pixels).float())
                self.is_pure = self._repeats_itself()
        except Exception as error:
            raise MexError(
                f"The encoder failed on a batch of observations: {type(error).__name__}: {error}"
            ) from error
        if not (
            isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2 and features.numel()
        ):
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise MexError(f"The encoder must give [batch, features], but for a batch of 2 it gave {found}.")
        self.size = features.shape[1]
        self.weights = [each for each in self.parameters() if each.requires_grad]
        for each in self.weights:
            each.data = each.data.contiguous()  # Adam views them as flat

    def _repeats_itself(self) -> bool:
        """False if a call counts or draws anything in Python, which compiling would freeze."""
        twin, inputs = _copied(self), torch.ones(2, self._observations.features + self._observations.pixels)

        def attributes() -> str:
            return repr([vars(module) for module in twin.modules()])

        before = attributes()
        first, second = twin(inputs), twin(inputs)
        return isinstance(first, Tensor) and torch.equal(first, second) and attributes() == before

    def forward(self, inputs: Tensor) -> Tensor:
        """[batch, features + pixels] → [batch, size]."""
        observations, parts = self._observations, []
        fields = {
            "features": inputs[:, : observations.features],
            "pixels": inputs[:, observations.features :],
        }
        for part, (field, place) in zip(observations.parts, observations.places, strict=True):
            values = fields[field][:, place]
            if part["kind"] != "categories":
                axes = part.get("axes", range(len(part["shape"])))
                values = values.reshape(-1, *(part["shape"][axis] for axis in axes))
                values = values.permute(0, *(np.argsort(axes) + 1).tolist())
            parts.append(values.clone(memory_format=torch.contiguous_format))  # the module may change it
        features: Tensor = self.module(observations.nest(parts))
        return features.float() if isinstance(features, Tensor) else features

    def frozen_copy(self) -> Self:
        """A TorchScript module copies its weights by itself, so the list of them must be made again."""
        twin, trained = _copied(self), set(map(id, self.weights))
        pairs = zip(twin.parameters(), self.parameters(), strict=True)
        twin.weights = [copied for copied, own in pairs if id(own) in trained]
        return twin.requires_grad_(False)

    def load_stored(self, weights: State) -> None:
        own = {name: each.shape for name, each in self.state_dict().items()}
        if own != {name: each.shape for name, each in weights.items()}:
            raise MexError(
                "The encoder's layers differ from those that were saved. Pass the same architecture."
            )
        self.load_state_dict(weights)
