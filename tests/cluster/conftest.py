import pytest

from pronk.cluster.session import connect, loopback_only
from tests.cluster.support import add_node


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Two real nodes on loopback, which this process has joined. Each has its own working folder."""
    from ray.cluster_utils import Cluster

    with loopback_only():
        nodes = Cluster()
        nodes.folders = [tmp_path_factory.mktemp("node") for _ in range(2)]
        try:
            add_node(nodes, 0, include_dashboard=False, no_monitor=True)
            add_node(nodes, 1)
            with connect(nodes.address):
                yield nodes
        finally:
            nodes.shutdown()
