"""Leverage: how little the data say about an action in a state. docs/exploration.md derives it."""

from mex_torch.data.leverage.counts import Leverage, action_bins

__all__ = ["Leverage", "action_bins"]
