"""A policy as one torch module, from the env's observation to the env's action, which ONNX can trace."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mex_torch.agents.policy import Policy
from mex_torch.errors import MexError
from mex_torch.networks import action_features
from mex_torch.networks.encoder import Encoder
from mex_torch.networks.recurrence import as_previous
from mex_torch.networks.squashing import FactoredSquashing
from mex_torch.spaces import nesting
from mex_torch.spaces.actions import ContinuousActions, DiscreteActions, FactoredActions
from mex_torch.spaces.observations import Layout

MASK, STATE, NEXT_STATE = "action_mask", "state", "next_state"


class Port(NamedTuple):
    """An input. Its shape leaves out the batch."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class PortablePolicy(nn.Module):
    """The module that is exported. `inputs` names its arguments, and `outputs` its results."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        if policy.normalisers:
            raise MexError(
                "This policy was trained behind NormalizeObservation, whose statistics an exported one would "
                "lack. Train without that wrapper: the agent scales observations itself."
            )
        self._policy, self.encoder, self.networks = (
            policy,
            policy.encoder,
            nn.ModuleList(policy.network.modules()),
        )
        if not self.networks:
            raise MexError("This policy is a table or a belief controller. Only networks can be exported.")
        observations = policy.observations
        self.inputs = [
            Port(_name("observation", part["path"]), tuple(part["shape"]), dtype)
            for part, dtype in zip(observations.parts, observations.dtypes, strict=True)
        ]
        self._add_ports()

    def _add_ports(self) -> None:
        """Those beside the observation's. `mask_counts` are the sizes of the mask's components."""
        policy, actions, memory = self._policy, self._policy.actions, self._policy.network.memory_size
        self.mask_counts = [count for count in actions.layout.get("counts", ()) if count]
        self.mask_name = (
            _name("observation", [policy.mask_key]) if policy.mask_key and actions.takes_masks else None
        )
        if policy.mask_network and not self.mask_name:
            self.mask_name = MASK
            self.inputs.append(Port(MASK, (sum(self.mask_counts),), "bool"))
        self._tree = actions.layout.get("nesting") or {
            "dtype": actions.layout["dtype"],
            "shape": actions.raw_dtype.shape,
        }
        self.outputs = [name for name, _ in _leaves(self._tree, "action")]
        if memory:
            self.inputs.append(Port(STATE, (memory + actions.size + 1,), "float32"))
            self.outputs.append(NEXT_STATE)
        if isinstance(actions, FactoredActions):
            self._squash = FactoredSquashing(actions.continuous.size, actions.counts.tolist(), "cpu")

    def forward(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        policy, named = self._policy, dict(zip((each.name for each in self.inputs), arguments, strict=True))
        features = self._encoded(arguments)
        state = named.get(STATE, features[:, :0])
        size = policy.network.memory_size
        outputs, memory = policy.network.step(np.empty(0), features, state[:, size:], state[:, :size])
        mask = named[self.mask_name].flatten(1) if self.mask_name else None
        chosen, raw = self._chosen(outputs, None if mask is None else mask.float() == 0)
        results, first = [], 0
        for _, leaf in _leaves(self._tree, "action"):
            own = raw[:, first : (first := first + math.prod(leaf["shape"]))]
            results.append(own.reshape(-1, *leaf["shape"]).to(getattr(torch, leaf["dtype"])))
        if size:
            results.append(torch.cat([memory, as_previous(chosen, policy.actions.size)], dim=1))
        return tuple(results)

    def expected(self, inputs: dict[str, np.ndarray]) -> list[Any]:
        """The outputs, as the policy itself gives them."""
        policy, tree = self._policy, self._policy.actions.layout.get("nesting")
        action, state = policy.predict(self._nested(inputs), inputs.get(STATE), action_masks=inputs.get(MASK))
        return [*([value for _, _, value in nesting.named_leaves(tree, action)] if tree else [action]), state]

    def _nested(self, inputs: dict[str, np.ndarray]) -> Any:
        observations = self._policy.observations
        return observations.nest([*inputs.values()][: len(observations.parts)])

    def _encoded(self, values: tuple[Tensor, ...]) -> Tensor:
        """What `Observations`, `ObservationScale` and the encoder do in turn."""
        observations, scale = self._policy.observations, self._policy.scale
        dtype = torch.from_numpy(scale.features.rows).dtype
        features, indices, pixels, categories = [], [], [], 0
        for part, value in zip(observations.parts, values, strict=False):
            if part["kind"] == "image":
                pixels.append(value.float().permute(0, *(axis + 1 for axis in part["axes"])).flatten(1))
                continue
            flat = value.reshape(-1, math.prod(part["shape"]))
            if part["kind"] == "numbers":
                features.append(flat.to(dtype))
                continue
            for column, (count, start) in enumerate(zip(part["counts"], part["starts"], strict=True)):
                category = flat[:, column].long() - start
                if observations.indices:
                    indices.append(category + categories)
                    categories += count
                else:
                    features.append(action_features(category, count).to(dtype))
        columns = [torch.cat(features, dim=1)] if features else []
        if columns and not scale.features.is_identity:
            columns = [scale.features.normalise_tensor(columns[0])]
        columns = [each.float() for each in columns]
        if pixels:
            centre, factor = map(torch.from_numpy, scale.image_affine())
            pixels = [(torch.cat(pixels, dim=1) - centre) * factor]
        if not indices:
            return self.encoder(torch.cat(columns + pixels, dim=1))
        assert isinstance(self.encoder, Encoder) and self.encoder.embedding
        # An EmbeddingBag would be exported as a loop.
        embedded = self.encoder.embedding.weight[torch.stack(indices, dim=1)].sum(dim=1)
        images = self.encoder.image_features(pixels[0]) if pixels else []
        return torch.cat([*columns, *map(self.encoder.normalised, [embedded, *images])], dim=1)

    def _chosen(self, outputs: Tensor, ruled_out: Tensor | None) -> tuple[Tensor, Tensor]:
        """The encoded actions, and the raw ones flat."""
        actions = self._policy.actions
        if isinstance(actions, DiscreteActions):
            if ruled_out is not None:
                forbidden = ruled_out.float()[:, torch.from_numpy(actions.mask_entries)].sum(dim=2) > 0
                outputs = outputs.masked_fill(forbidden & ~forbidden.all(dim=1, keepdim=True), -math.inf)
            chosen = outputs.argmax(dim=1)
            return chosen, torch.from_numpy(actions.values.astype(np.int64)).reshape(actions.size, -1)[chosen]
        if isinstance(actions, ContinuousActions):
            return outputs.tanh(), _stretched(actions, outputs.tanh())
        assert isinstance(actions, FactoredActions)
        size = actions.continuous.size
        if ruled_out is not None:  # a mask that leaves a component no value says nothing
            counts = [each.sum(dim=1) for each in (~ruled_out).float().split(actions.counts.tolist(), 1)]
            is_usable = torch.stack(counts, dim=1).amin(dim=1, keepdim=True) > 0
            ruled_out = nn.functional.pad((ruled_out & is_usable).float(), (size, 0)) > 0
        chosen = self._squash(outputs, ruled_out)
        choices = torch.stack(
            [each.argmax(dim=1) for each in chosen[:, size:].split(actions.counts.tolist(), 1)], 1
        )
        parts = [_stretched(actions.continuous, chosen[:, :size])] if size else []
        raw = torch.cat([*parts, (choices + torch.from_numpy(actions.starts)).double()], dim=1)
        return chosen, raw[:, torch.from_numpy(actions.is_discrete.argsort(kind="stable").argsort())]


def _stretched(actions: ContinuousActions, action: Tensor) -> Tensor:
    radius, centre, low, high = (
        torch.from_numpy(each.ravel()) for each in (actions.radius, actions.centre, actions.low, actions.high)
    )
    stretched = (action.double() * radius + centre).maximum(low).minimum(high)
    return torch.where(torch.from_numpy(actions.is_whole), stretched.round(), stretched)


def _name(root: str, path: list[Any]) -> str:
    return ".".join(map(str, [root, *path]))


def _leaves(tree: Layout, name: str) -> Iterator[tuple[str, Layout]]:
    if "children" not in tree:
        yield name, tree
        return
    for key, child in zip(tree["keys"] or range(len(tree["children"])), tree["children"], strict=True):
        yield from _leaves(child, _name(name, [key]))
