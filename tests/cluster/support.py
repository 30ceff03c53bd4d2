from dataclasses import replace

import psutil

from tests.tiny import tiny_model

NODE = {"num_cpus": 2, "object_store_memory": 80 << 20}
PROMPT = list(range(40, 140))


def long_winded():
    """A context long enough that a reply is still under way when its worker is killed."""
    return tiny_model("llama", max_position_embeddings=4096).path


def kill(worker):
    psutil.Process(worker.pid).kill()


def outcome(handle):
    """All that a client sees, but for what the prefix cache supplied."""
    return [replace(result, n_cached_tokens=0) for result in handle.results()]
