"""A picture of where the agent has been, and of where it is optimistic."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mex_torch.agents.agent import Agent
from mex_torch.agents.values import usual_actions, values_of
from mex_torch.errors import MexError
from mex_torch.spaces.actions import FactoredActions

_MOST_STATES, _MOST_BYTES = 8_192, 2**25
_FEWEST_BINS, _MOST_BINS = 12, 40
_MOST_FACTORED_ACTIONS = 16
_SIDE, _LEFT, _TOP, _BOTTOM, _RIGHT = 300, 84, 32, 76, 8  # pixels, of a panel and its margins
_FONT_SIZE = 18  # TensorBoard shows the picture at half size
_COLOURS = np.array([[40, 20, 90], [40, 110, 150], [70, 185, 120], [250, 230, 60]])  # from low to high
_UNVISITED = 235


class _Axis(NamedTuple):
    """Where some states lie along it."""

    name: str
    places: np.ndarray
    low: float
    high: float
    bins: int


def check_map_features(agent: Agent) -> None:
    features = agent.spaces.observations.features
    if any(each >= features for each in agent.settings.map_features):
        raise MexError(
            f"--map-features count from 0, and the observations have {features:,} that are not pixels."
        )


def optimism_map(agent: Agent) -> np.ndarray | None:
    """[height, width, 3], from a sample of the replay. None for a class that has no values to show."""
    experience, space = agent.learner.experience, agent.spaces.actions
    replay, size = experience.replay, agent.spaces.observations.dtype.itemsize
    if not experience.leverage.cells:
        return None
    slots = experience.replay.fair_sample(max(64, min(_MOST_STATES, _MOST_BYTES // size)))
    rows, first, visits = np.unique(replay.state[slots], return_index=True, return_counts=True)
    records = replay.observations.take(rows)
    is_factored = isinstance(space, FactoredActions)
    actions = replay.action[slots[-_MOST_FACTORED_ACTIONS:]] if is_factored else usual_actions(space)
    with suppress(MexError):
        value, optimism = values_of(agent.learner, records, actions)
        if replay.masked and not is_factored:
            value[replay.forbidden(slots[first], 0)] = -np.inf
        across, up = _axes(agent, records)
        cells = np.ravel_multi_index([_bins(up), _bins(across)], (up.bins, across.bins))
        gains = (value + optimism).max(axis=1) - value.max(axis=1)
        counts, sums = (np.bincount(cells, each, up.bins * across.bins) for each in (visits, visits * gains))
        counts[counts == 0] = np.nan
        return np.hstack(
            [
                _panel("Visits, on a log scale", counts * len(replay) / len(slots), across, up, is_log=True),
                _panel("Optimism, in rewards", sums / counts, across, up, is_log=False),
            ]
        )
    return None


def _axes(agent: Agent, records: np.ndarray) -> tuple[_Axis, _Axis]:
    observations, chosen = agent.spaces.observations, agent.settings.map_features
    features, (part, *others) = records["features"], observations.parts
    is_one_hot = not (others or observations.pixels or observations.indices) and (
        np.isin(features, (0, 1)).all() and (features.sum(axis=1) == 1).all()
    )
    if is_one_hot and not chosen:  # distances say nothing, but the places are often a grid
        width = part["shape"][-1] if len(part["shape"]) > 1 else math.isqrt(observations.features - 1) + 1
        height, (row, column) = (
            math.ceil(observations.features / width),
            np.divmod(features.argmax(axis=1), width),
        )
        return _Axis("column", column, 0, width - 1, min(width, _SIDE)), _Axis(
            "row", row, height - 1, 0, min(height, _SIDE)
        )
    if not chosen and 0 < observations.features <= 2 and not (observations.pixels or observations.indices):
        chosen = (0, observations.features - 1)
    if chosen:
        names, places = [f"feature {each}" for each in chosen], features[:, chosen].T
    else:
        points = agent.learner.experience.leverage.embedding.first_points(records)
        points = np.pad(points - points.mean(axis=0), ((0, 0), (0, 1)))
        names, places = (
            ["direction 1", "direction 2"],
            np.linalg.eigh(points.T @ points)[1].T[:-3:-1] @ points.T,
        )
    bins = int(np.clip(math.sqrt(len(records)) / 2, _FEWEST_BINS, _MOST_BINS))
    across, up = (
        _Axis(name, each, np.quantile(each, 0.001), np.quantile(each, 0.999), bins)
        for name, each in zip(names, places, strict=True)
    )
    return across, up


def _bins(axis: _Axis) -> np.ndarray:
    shares = (axis.places - axis.low) / ((axis.high - axis.low) or 1)
    return np.rint(shares.clip(0, 1) * (axis.bins - 1)).astype(int)


def _coloured(shares: np.ndarray) -> Image.Image:
    stops = np.linspace(0, 1, len(_COLOURS))
    colours = np.stack([np.interp(shares, stops, each) for each in _COLOURS.T], axis=-1)
    return Image.fromarray(np.nan_to_num(colours, nan=_UNVISITED).astype(np.uint8))


def _panel(title: str, values: np.ndarray, across: _Axis, up: _Axis, is_log: bool) -> np.ndarray:
    """Drawn with Pillow, since Matplotlib would take as long as a thousand steps."""
    ends = np.nanmin(values), np.nanmax(values)
    low, high, scaled = (np.log(each) if is_log else each for each in (*ends, values))
    shares = ((scaled - low) / ((high - low) or 1)).reshape(up.bins, across.bins)[::-1]
    right, bottom = _LEFT + _SIDE, _TOP + _SIDE
    panel = Image.new("RGB", (right + _RIGHT, bottom + _BOTTOM), "white")
    panel.paste(_coloured(shares).resize((_SIDE, _SIDE), Image.Resampling.NEAREST), (_LEFT, _TOP))
    panel.paste(_coloured(np.tile(np.linspace(0, 1, _SIDE), (12, 1))), (_LEFT, bottom + 34))
    labels = [
        (title, _LEFT + _SIDE / 2, 5, 0.5),
        (across.name, _LEFT + _SIDE / 2, bottom + 6, 0.5),
        (f"{across.low:.3g}", _LEFT, bottom + 6, 0),
        (f"{across.high:.3g}", right, bottom + 6, 1),
        (up.name.replace(" ", "\n"), 2, _TOP + _SIDE / 2 - _FONT_SIZE, 0),
        (f"{up.low:.3g}", _LEFT - 5, bottom - _FONT_SIZE, 1),
        (f"{up.high:.3g}", _LEFT - 5, _TOP, 1),
        (f"{ends[0]:,.0f}" if is_log else f"{ends[0]:.3g}", _LEFT, bottom + 50, 0),
        (f"{ends[1]:,.0f}" if is_log else f"{ends[1]:.3g}", right, bottom + 50, 1),
    ]
    draw, font = ImageDraw.Draw(panel), ImageFont.load_default(_FONT_SIZE)
    for text, x, y, alignment in labels:
        draw.text((x - alignment * font.getlength(text), y), text, "black", font)
    return np.asarray(panel)
