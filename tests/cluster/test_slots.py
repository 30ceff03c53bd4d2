import pytest
import ray

from pronk.cluster.plan import Plan
from pronk.cluster.session import ClusterError
from pronk.cluster.slots import reserve
from pronk.cluster.worker import Worker, with_own_card
from tests.cluster.support import add_node


def test_every_card_of_unlike_nodes_gets_a_worker(cluster):
    """The cards exist only in Ray's accounts, which is all that reserving looks at."""
    nodes = [add_node(cluster, num_cpus=8, num_gpus=1), add_node(cluster, num_cpus=4, num_gpus=2)]
    try:
        with reserve(Plan.checked("model", 3, 1, 120, {"device": "webgpu"})) as slots:
            assert [slot.threads for slot in slots] == [2, 2, 2]
            workers = [slot.start(Worker) for slot in slots]
            asked = [
                worker.__ray_call__.remote(lambda own: (own.locate().node, with_own_card({"device": "webgpu"})))
                for worker in workers
            ]
            cards = {(node, options["device"]) for node, options in ray.get(asked)}
        one, two = (node.node_id for node in nodes)
        assert cards == {(one, "webgpu:0"), (two, "webgpu:0"), (two, "webgpu:1")}
        too_many = Plan.checked("model", 4, 1, 120, {"device": "cuda"})
        with pytest.raises(ClusterError, match="4 workers need 2 CPUs and a GPU each"), reserve(too_many):
            pass
    finally:
        for node in nodes:
            cluster.remove_node(node)
