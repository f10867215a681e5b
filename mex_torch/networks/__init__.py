"""Networks and their optimiser."""

from mex_torch.networks.mlp import MLP, Average, Network, action_features, uniform_parameter

__all__ = ["MLP", "Average", "Network", "action_features", "uniform_parameter"]
