"""Runs a Ray cluster of two nodes on loopback, and prints its address. It ends when its input closes."""

import os
import sys

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# Or Ray swaps loopback for this machine's route to a public DNS server. With it, `ray start` adds no node.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with the dashboard and statistics off, this server asks cloud metadata addresses where it is.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *args, **kwargs: None

cluster = Cluster()
cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True)
cluster.add_node(node_ip_address="127.0.0.1")
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
