"""Leverage: how little the data say about an action in a state. docs/exploration.md derives it."""

from mex_torch.data.leverage.counts import Leverage, action_bins
from mex_torch.data.leverage.episodic import EpisodicLeverage

__all__ = ["EpisodicLeverage", "Leverage", "action_bins"]
