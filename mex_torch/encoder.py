"""A small convolutional network for each image in an observation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mex_torch.networks import Network, uniform_parameter

_FIRST_CHANNELS, _LATER_CHANNELS = 16, 32
_LARGEST_MAP_SIDE = 12  # strided layers are added until the feature map is this small
_WIDE_STRIDE_FROM = 48


class Encoder(Network):
    """Replaces each image by `width` learned features. Other features pass through untouched."""

    def __init__(
        self, features: int, images: Sequence[tuple[int, int, int]], width: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.width = width
        self.size = features + width * len(images)
        self._input_sizes = [features, *(math.prod(shape) for shape in images)]
        self.images = nn.ModuleList(_ImageEncoder(shape, width, generator) for shape in images)
        self.weights = list(self.parameters())

    def forward(self, inputs: Tensor) -> Tensor:
        """[batch, features + pixels] → [batch, size]."""
        if not self.images:
            return inputs
        features, *images = inputs.split(self._input_sizes, dim=1)
        return torch.cat([features, *(net(image) for net, image in zip(self.images, images, strict=True))], 1)


class _ImageEncoder(nn.Module):
    def __init__(self, shape: tuple[int, int, int], width: int, generator: torch.Generator) -> None:
        super().__init__()
        self._shape = shape
        self._strides = _strides(max(shape[:2]))
        self.kernels, self.biases = nn.ParameterList(), nn.ParameterList()
        rows, columns, channels = shape
        for index, stride in enumerate(self._strides):
            side, outputs = max(3, 2 * stride - 1), _LATER_CHANNELS if index else _FIRST_CHANNELS
            limit = (channels * side**2) ** -0.5
            self.kernels.append(uniform_parameter((outputs, channels, side, side), limit, generator))
            self.biases.append(nn.Parameter(torch.zeros(outputs)))
            rows, columns, channels = math.ceil(rows / stride), math.ceil(columns / stride), outputs
        size = rows * columns * channels
        self.projection = uniform_parameter((size, width), size**-0.5, generator)
        self.offset = uniform_parameter((width,), size**-0.5, generator)

    def forward(self, pixels: Tensor) -> Tensor:
        # Channels stay last in memory, where the CPU's convolutions are fastest.
        maps = pixels.reshape(-1, *self._shape).permute(0, 3, 1, 2)
        for kernel, bias, stride in zip(self.kernels, self.biases, self._strides, strict=True):
            maps = torch.conv2d(maps, kernel, bias, stride, padding=kernel.shape[-1] // 2).relu()
        embedding = torch.addmm(self.offset, maps.permute(0, 2, 3, 1).flatten(1), self.projection)
        return torch.layer_norm(embedding, embedding.shape[-1:])


def _strides(side: int) -> list[int]:
    strides: list[int] = []
    while side > _LARGEST_MAP_SIDE:
        strides.append(4 if side >= _WIDE_STRIDE_FROM and not strides else 2)
        side = math.ceil(side / strides[-1])
    return strides or [1]
