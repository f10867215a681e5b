"""Where the agent is optimistic, and how much. docs/exploration.md describes it."""

from mex_torch.explore.leverage import Leverage, action_bins
from mex_torch.explore.search import Search

__all__ = ["Leverage", "Search", "action_bins"]
