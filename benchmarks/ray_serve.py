"""Why replicas are plain actors: the same streaming job on them, or on Ray Serve. Run the two by turns.

python benchmarks/ray_serve.py actors MODEL
python benchmarks/ray_serve.py serve MODEL     needs pip install "ray[serve]"

Both get two one-thread replicas on a local cluster, and clients in the front's process. Serve gets its best: no HTTP
proxy, its settings for throughput, and tokens gathered as pronk's replicas gather them.
"""

import argparse
import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import psutil

import pronk
from pronk.cluster import load_cluster
from pronk.cluster.session import LOCAL, connect
from pronk.engine.request import Request
from pronk.engine.results import Delta

Stream = Callable[[Request], AsyncIterator[list[Delta]]]

OPTIONS = {"threads": 1, "speculate": False, "device": "cpu"}
SERVE_TUNING = {  # RAY_SERVE_THROUGHPUT_OPTIMIZED, less its HTTP servers
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
}
rng = np.random.default_rng(0)


@contextmanager
def actors(source: str) -> Iterator[Stream]:
    async def stream(request: Request) -> AsyncIterator[list[Delta]]:
        async for delta in model.submit(request):
            yield [delta]

    with load_cluster(source, replicas=2, **OPTIONS) as model:
        yield stream


class Deployment:
    def __init__(self, source: str) -> None:
        from ray.serve._private import replica

        # Next, Serve opens a gRPC port on every interface, and has no setting for that. Keep it on loopback.
        listen = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: listen(server, "127.0.0.1:0")
        self._model, self._n_replies = pronk.load(source, **OPTIONS), 0

    async def __call__(self, request: Request) -> AsyncIterator[list[Delta]]:
        from pronk.cluster.host import gather_seconds

        self._n_replies += 1
        with self._model.submit(request) as handle:
            yield [await anext(aiter(handle))]
            deltas, n_sent, ending = handle.deltas, 1, asyncio.create_task(handle.aresults())
            while not ending.done():
                await asyncio.wait([ending], timeout=gather_seconds(self._n_replies))
                if news := deltas[n_sent:]:
                    n_sent += len(news)
                    yield news
        self._n_replies -= 1


@contextmanager
def serve(source: str) -> Iterator[Stream]:
    for name, value in SERVE_TUNING.items():
        os.environ.setdefault(name, value)
    with connect(LOCAL):  # first, or Serve would start a cluster of its own, open to the network
        from ray import serve

        serve.start(proxy_location="Disabled")
        quiet = {"enable_access_log": False}
        deployment = serve.deployment(Deployment, num_replicas=2, max_ongoing_requests=64, logging_config=quiet)
        handle = serve.run(deployment.bind(source), route_prefix=None)
        streaming = cache(lambda: handle.options(stream=True))  # it has to be made inside the event loop
        yield lambda request: streaming().remote(request)


async def clients(stream: Stream, count: int, n_requests: int, n_tokens: int) -> tuple[float, float]:
    """Each sends fresh prompts of 8 tokens in turn. Returns the median ms to a first token, and all tokens a second."""
    waits = []

    async def client() -> None:
        for _ in range(n_requests):
            options = {"max_tokens": n_tokens, "ignore_eos": True, "temperature": 0}
            sent, n_received = time.perf_counter(), 0
            async for deltas in stream(Request(rng.integers(3, 500, 8).tolist(), options)):
                if not n_received:
                    waits.append(time.perf_counter() - sent)
                n_received += sum(len(delta.tokens) for delta in deltas)
            assert n_received == n_tokens

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(count)))
    return 1000 * median(waits), count * n_requests * n_tokens / (time.perf_counter() - began)


async def measure(stream: Stream, began: float) -> None:
    await clients(stream, 1, 1, 1)
    print(f"start-up {time.perf_counter() - began:.1f} s", end="; ")
    await clients(stream, 16, 1, 2)
    for count, n_requests in (1, 4), (16, 2):
        figures = await clients(stream, count, n_requests, 48)
        print("{} clients: first token {:.1f} ms, {:.0f} tok/s".format(count, *figures), end="; ")
    sizes = []
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            sizes.append(process.memory_full_info().uss)
    print(f"{len(sizes)} processes, {sum(sizes) / 1e6:.0f} MB of private memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["actors", "serve"])
    parser.add_argument("model", type=Path)
    args, began = parser.parse_args(), time.perf_counter()
    with {"actors": actors, "serve": serve}[args.what](str(args.model.resolve())) as stream:
        asyncio.run(measure(stream, began))


if __name__ == "__main__":
    main()
