from contextlib import chdir, contextmanager, suppress
from dataclasses import replace

import psutil
import ray

from tests.server.process import wait_until
from tests.shared import data
from tests.tiny import tiny_model

PROMPT = list(range(40, 140))


def add_node(cluster, folder=1, **options):
    with chdir(cluster.folders[folder]):
        return cluster.add_node(**{"num_cpus": 2, "object_store_memory": 80 << 20} | options)


def await_vacancy():
    """Ray frees a model's CPUs a little after it closes. Until then, it may put two workers on one node."""
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def stories():
    return str(data("stories260K/stories260K.bin"))


def long_winded():
    """A context long enough that a reply is still under way when its worker is killed."""
    return tiny_model("llama", max_position_embeddings=4096).path


def kill(worker):
    psutil.Process(worker.pid).kill()


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def frozen(worker):
    process = psutil.Process(worker.pid)
    process.suspend()
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def outcome(handle):
    """All that a client sees, but for what the prefix cache supplied."""
    return [replace(result, n_cached_tokens=0) for result in handle.results()]
