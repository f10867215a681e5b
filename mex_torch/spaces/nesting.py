"""Tuple and Dict actions, as one flat array of their numbers."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from mex_torch.errors import BadData, MexError
from mex_torch.spaces.observations import Layout, as_array


def leaves(space: spaces.Space) -> Iterator[spaces.Space]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for child in space.values() if isinstance(space, spaces.Dict) else space:
            yield from leaves(child)
    else:
        yield space


def tree_of(space: spaces.Space) -> Layout:
    """Plain data, from which `flatten` and `nest` work."""
    if isinstance(space, spaces.Tuple):
        return {"keys": None, "children": [tree_of(child) for child in space]}
    if isinstance(space, spaces.Dict):
        if odd := [key for key in space if type(key) not in (str, int)]:
            raise MexError(f"The key {odd[0]!r} of the action space is not supported. Use a plain str.")
        return {"keys": list(space), "children": [tree_of(child) for child in space.values()]}
    return {"dtype": str(space.dtype), "shape": [int(each) for each in space.shape or ()]}


def named_leaves(tree: Layout, value: Any, name: str = "action") -> Iterator[tuple[str, Layout, Any]]:
    if "children" not in tree:
        yield name, tree, value
        return
    keys = range(len(tree["children"])) if tree["keys"] is None else tree["keys"]
    kind = (tuple, list, np.ndarray) if tree["keys"] is None else Mapping
    try:
        children = (
            [value[key] for key in keys] if isinstance(value, kind) and len(value) == len(keys) else None
        )
    except (KeyError, TypeError):
        children = None
    if children is None:
        expected = f"a tuple of {len(keys)}" if tree["keys"] is None else f"a dict with the keys {keys}"
        raise BadData(f"{name} is {value!r}, but its space has {expected}")
    for key, branch, child in zip(keys, tree["children"], children, strict=True):
        yield from named_leaves(branch, child, f"{name}[{key!r}]")


def flatten(tree: Layout, action: Any) -> np.ndarray:
    parts = named_leaves(tree, action)
    return np.concatenate([numbers(value, tuple(leaf["shape"]), name) for name, leaf, value in parts])


def nest(tree: Layout, flat: np.ndarray) -> Any:
    """`flat` may have a leading axis for a batch, and then so has each leaf."""

    def build(node: Layout) -> Any:
        nonlocal flat
        if "children" in node:
            children = tuple(map(build, node["children"]))
            return children if node["keys"] is None else dict(zip(node["keys"], children, strict=True))
        own, flat = np.split(flat, [math.prod(node["shape"])], axis=-1)
        value = own.astype(node["dtype"]).reshape((*own.shape[:-1], *node["shape"]))
        return value if value.dtype.kind == "f" else value[()]

    return build(tree)


def numbers(action: Any, shape: tuple[int, ...], name: str = "action") -> np.ndarray:
    """A flat array, once `action` has been checked against `shape`."""
    with suppress(TypeError, ValueError):
        values = as_array(action)
        if values.dtype.kind in "biuf" and (values.shape == shape or values.size == math.prod(shape) == 1):
            return values.ravel()
    raise BadData(f"{name} is {action!r}, but its space has numbers of shape {shape}")
