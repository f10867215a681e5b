"""Learned features for an observation's images and large categories."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mex_torch.networks.mlp import Network, uniform_parameter

_LARGEST_MAP_SIDE = 12  # strided layers are added until the feature map is this small
_WIDE_STRIDE_FROM = 48
_EMBEDDING_INIT = 0.02  # layer norm undoes the scale, so small rows just adapt sooner


class Inputs(NamedTuple):
    """The columns of an observation, in order."""

    features: int
    indices: int  # each picks one of `categories`
    categories: int
    images: Sequence[tuple[int, int, int]]  # height, width, channels


class Encoder(Network):
    """Replaces the indices, and each image, by `width` learned features."""

    def __init__(
        self, inputs: Inputs, width: int, channels: tuple[int, int], generator: torch.Generator
    ) -> None:
        super().__init__()
        self.width, self.channels = width, channels
        self.size = inputs.features + width * (bool(inputs.indices) + len(inputs.images))
        self._input_sizes = [inputs.features, inputs.indices, sum(map(math.prod, inputs.images))]
        self._image_sizes = [*map(math.prod, inputs.images)]
        self.images = nn.ModuleList(
            _ImageEncoder(shape, width, channels, generator) for shape in inputs.images
        )
        self.weights = list(self.parameters())
        self.embedding = None
        if inputs.indices:
            table = uniform_parameter((inputs.categories, width), _EMBEDDING_INIT, generator)
            self.embedding = nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum", sparse=True)

    def forward(self, inputs: Tensor) -> Tensor:
        """[batch, features + indices + pixels] → [batch, size]."""
        if not (self.images or self.embedding):
            return inputs
        features, indices, pixels = inputs.split(self._input_sizes, dim=1)
        learned = [self.embedding(indices.long())] if self.embedding else []
        return torch.cat([features, *map(self.normalised, learned + self.image_features(pixels))], dim=1)

    def image_features(self, pixels: Tensor) -> list[Tensor]:
        images = pixels.split(self._image_sizes, dim=1) if self.images else ()
        return [network(image) for network, image in zip(self.images, images, strict=True)]

    def normalised(self, learned: Tensor) -> Tensor:
        return torch.layer_norm(learned, [self.width])


class _ImageEncoder(nn.Module):
    """A small convolutional network, and a linear layer."""

    def __init__(
        self, shape: tuple[int, int, int], width: int, channels: tuple[int, int], generator: torch.Generator
    ) -> None:
        super().__init__()
        self._shape = shape
        self.convolutions = nn.ModuleList()
        rows, columns, inputs = shape
        for index, stride in enumerate(_strides(max(rows, columns))):
            side, outputs = max(3, 2 * stride - 1), channels[index > 0]
            with torch.random.fork_rng(devices=[]):  # its own draws are not used
                layer = nn.Conv2d(inputs, outputs, side, stride, padding=side // 2)
            layer.weight = uniform_parameter(layer.weight.shape, (inputs * side**2) ** -0.5, generator)
            layer.bias = nn.Parameter(torch.zeros(outputs))
            self.convolutions.append(layer)
            rows, columns, inputs = math.ceil(rows / stride), math.ceil(columns / stride), outputs
        size = rows * columns * inputs
        self.projection = uniform_parameter((size, width), size**-0.5, generator)
        self.offset = uniform_parameter((width,), size**-0.5, generator)

    def forward(self, pixels: Tensor) -> Tensor:
        # Channels stay last in memory, where the CPU's convolutions are fastest.
        maps = pixels.reshape(-1, *self._shape).permute(0, 3, 1, 2)
        for layer in self.convolutions:
            maps = layer(maps).relu()
        return torch.addmm(self.offset, maps.permute(0, 2, 3, 1).flatten(1), self.projection)


def _strides(side: int) -> list[int]:
    strides: list[int] = []
    while side > _LARGEST_MAP_SIDE:
        strides.append(4 if side >= _WIDE_STRIDE_FROM and not strides else 2)
        side = math.ceil(side / strides[-1])
    return strides or [1]
