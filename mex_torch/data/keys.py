"""Short names for observations, for classes that tell them apart exactly."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import torch

from mex_torch.storage import bytes_as_tensor

KEY_BYTES = 12


def key_of(features: np.ndarray) -> bytes:
    """A short name for one observation's features, which may be thousands of numbers."""
    # Adding zero turns −0.0 into 0.0.
    return blake2b((features + 0).data, digest_size=KEY_BYTES).digest()


def keys_as_tensor(keys: Sequence[bytes]) -> torch.Tensor:
    return bytes_as_tensor(b"".join(keys)).view(-1, KEY_BYTES)


def keys_from_tensor(keys: torch.Tensor) -> list[bytes]:
    return [key.tobytes() for key in keys.numpy()]
