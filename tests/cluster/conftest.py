import pytest

from pronk.cluster.session import connect, loopback_only
from tests.cluster.support import NODE


@pytest.fixture(scope="package")
def cluster():
    """Two real nodes on loopback, which this process has joined."""
    from ray.cluster_utils import Cluster

    with loopback_only():
        nodes = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False, "no_monitor": True})
        try:
            nodes.add_node(**NODE)
            with connect(nodes.address):
                yield nodes
        finally:
            nodes.shutdown()
