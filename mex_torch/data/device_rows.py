"""The replay's observations, kept on a GPU, so that a batch sends only their row numbers."""

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.observation_table import ObservationTable
from mex_torch.data.tensors import to_tensor


class DeviceRows:
    """A device's copy of the table. The CPU's copy still finds duplicates and cells, and is saved."""

    def __init__(self, table: ObservationTable, device: torch.device) -> None:
        self._table, self._device = table, device
        self.reload()

    def reload(self) -> None:
        self.capacity = self._table.capacity
        records = self._table.take(np.arange(0))
        samples = {name: torch.from_numpy(records[name].copy()) for name in ("features", "pixels")}
        self._fields = {
            name: each.new_zeros(self.capacity, each.shape[1], device=self._device)
            for name, each in samples.items()
            if each.shape[1]
        }
        for rows in np.array_split(np.arange(len(self._table)), 1 + len(self._table) // 1_024):
            self.store(rows)

    def store(self, rows: np.ndarray) -> None:
        if self._table.capacity != self.capacity:
            return self.reload()
        records, index = self._table.take(rows), to_tensor(rows, self._device)
        for name, field in self._fields.items():
            field[index] = to_tensor(records[name].copy(), self._device)

    def inputs(self, rows: np.ndarray, scale: ObservationScale) -> Tensor:
        """What `scale.normalise` gives for those rows."""
        index, parts = to_tensor(rows, self._device), []
        for name, field in self._fields.items():
            values = field.index_select(0, index)
            if name == "pixels":
                centre, factor = (to_tensor(each, self._device) for each in scale.image_affine())
                values = (values - centre) * factor
            elif not scale.features.is_identity:
                values = scale.features.normalise_tensor(values)
            parts.append(values.float())
        return torch.cat(parts, dim=1)
