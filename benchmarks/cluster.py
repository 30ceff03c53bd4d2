"""Replicas and stages on a local Ray cluster, with one thread for each worker.

python benchmarks/cluster.py replicas MODEL    two replicas against one
python benchmarks/cluster.py stages MODEL      what a hop costs, how well stages overlap, and what each one holds
"""

import argparse
import asyncio
import time
from statistics import median

import numpy as np
import psutil
import ray

import pronk
from pronk.backends.common.settings import weight_bytes
from pronk.cluster import load_cluster
from pronk.cluster.pipeline import layer_sizes, split_layers
from pronk.cluster.session import loopback_only
from pronk.engine.request import Request
from pronk.model.checkpoint import open_checkpoint

OPTIONS = {"threads": 1, "speculate": False, "device": "cpu"}
rng = np.random.default_rng(0)


def speed(model, n_sequences: int, n_tokens: int, is_streamed: bool = False) -> float:
    """New tokens a second, over all sequences. As in the server and in batch jobs, each has a coroutine."""

    async def client(prompt: list[int]) -> None:
        handle = model.submit(Request(prompt, {"max_tokens": n_tokens, "ignore_eos": True, "temperature": 0}))
        if is_streamed:
            async for _ in handle:
                pass
        await handle.aresults()

    async def clients() -> None:
        await asyncio.gather(*map(client, rng.integers(3, 500, (n_sequences, 1)).tolist()))

    began = time.perf_counter()
    asyncio.run(clients())
    return n_sequences * n_tokens / (time.perf_counter() - began)


def step_ms(model, n_tokens: int) -> float:
    out = model.generate([int(rng.integers(3, 500))], max_tokens=n_tokens, ignore_eos=True, temperature=0)
    return 1000 * out.timings.generate_seconds / (n_tokens - 1)


@ray.remote(num_cpus=0)
class Unconnected:
    """A process that works by itself. Two of them show what the cores and their memory allow."""

    def __init__(self, source: str) -> None:
        self._model = pronk.load(source, **OPTIONS)

    def speed(self, n_sequences: int, n_tokens: int) -> float:
        return speed(self._model, n_sequences, n_tokens)


def replicas(source: str, each: int, n_tokens: int, rounds: int) -> None:
    unconnected = [Unconnected.remote(source) for _ in range(2)]

    def measure(n_tokens: int) -> list[float]:
        limits = [n * min(ray.get([actor.speed.remote(each, n_tokens) for actor in unconnected[:n]])) for n in (1, 2)]
        whole = [speed(one, each, n_tokens), speed(two, 2 * each, n_tokens)]
        began, streamed = time.process_time(), speed(two, 2 * each, n_tokens, is_streamed=True)
        front = (time.process_time() - began) / (2 * each * n_tokens / streamed) / 2
        return [*limits, *whole, streamed, front]

    with load_cluster(source, **OPTIONS) as one, load_cluster(source, replicas=2, **OPTIONS) as two:
        measure(2)
        rates = np.array([measure(n_tokens) for _ in range(rounds)])
    for name, columns in {"unconnected processes": [0, 1], "replicas": [2, 3], "two streaming": [2, 4]}.items():
        pair = rates[:, columns]
        figures = "one {:.1f}, two {:.1f} tok/s".format(*np.median(pair, axis=0))
        print(f"{name}, {each} sequences on each: {figures}; {median(pair[:, 1] / pair[:, 0]):.2f}x")
    print(f"the front takes {median(rates[:, 5]):.1%} of a core for each replica that streams")


def stages(source: str, each: int, n_tokens: int, rounds: int) -> None:
    with load_cluster(source, **OPTIONS) as one, load_cluster(source, stages=2, **OPTIONS) as two:
        for model in (one, two):
            speed(model, each, 2)
        megabytes = [
            psutil.Process(worker.pid).memory_info().rss // 10**6 for worker in one.workers[0] + two.workers[0]
        ]
        print("resident MB: whole {}, stages {} and {}".format(*megabytes))
        steps = np.array([[step_ms(model, n_tokens) for model in (one, two)] for _ in range(rounds)])
        figures = "one stage {:.2f}, two {:.2f} ms".format(*np.median(steps, axis=0))
        print(f"a step: {figures}; the hop adds {median(steps[:, 1] - steps[:, 0]):.2f} ms")
        rates = np.array([[speed(one, each, n_tokens), speed(two, 2 * each, n_tokens)] for _ in range(rounds)])
        print("{} sequences for each stage: one stage {:.1f}, two {:.1f} tok/s".format(each, *np.median(rates, axis=0)))
    decoder = open_checkpoint(source).decoder
    sizes = layer_sizes(decoder, lends=decoder.head.weight is decoder.embedding.weight)
    held = [sum(sizes[half.start : half.stop]) for half in split_layers(sizes, [1, 1])]
    shares = ", ".join(f"{n_bytes / weight_bytes(decoder, range(len(sizes))):.1%}" for n_bytes in held)
    print(f"weights held: {shares}; a token's activations: {4 * decoder.width} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["replicas", "stages"])
    parser.add_argument("model")
    parser.add_argument("--sequences", type=int, default=8, help="for each worker")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with loopback_only():  # three workers are loaded, though at most two compute at once
        ray.init("local", num_cpus=3, object_store_memory=100 << 20, include_dashboard=False, log_to_driver=False)
        try:
            {"replicas": replicas, "stages": stages}[args.what](args.model, args.sequences, args.tokens, args.rounds)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
