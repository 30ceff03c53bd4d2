"""Clients that close their sockets, at moments that the test chooses by letting the engine take one step at a time."""

import asyncio
import json
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import uvicorn

import pronk
from pronk.server.app import create_app
from pronk.server.config import ServerConfig
from pronk.server.run import listen
from pronk.server.wire import send_stream
from tests.server.process import Server, wait_until

TEXT = "/v1/completions"
PACER = {"prompt": [5], "seed": 1, "max_tokens": 100, "ignore_eos": True}
LONG = {"prompt": list(range(10, 260)) * 8, "ignore_eos": True}


class Paced:
    """The engine waits for a permit at each token of the first request."""

    def __init__(self, model):
        self._model, self.permits, self.handles, self.n_draws = model, threading.Semaphore(0), [], []

    def __getattr__(self, name):
        return getattr(self._model, name)

    def submit(self, request):
        def pace(ids, logits, number=len(self.handles)):  # noqa: B008
            self.n_draws[number] += 1
            assert number or self.permits.acquire(timeout=120)

        self.n_draws.append(0)
        self.handles.append(self._model.submit(replace(request, options=request.options | {"logits_function": pace})))
        return self.handles[-1]


@pytest.fixture
def paced(coder_folder):
    with pronk.load(coder_folder, speculate=False) as model, listen(ServerConfig(port=0)) as listener:
        paced = Paced(model)
        server = uvicorn.Server(uvicorn.Config(create_app([paced]), log_config=None, lifespan="off", ws="none"))
        paced.server = Server(None, listener.getsockname()[1], None)
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        yield paced
        paced.permits.release(10_000)
        server.should_exit = True
        thread.join()


def start(paced, body):
    n_before, connection = len(paced.handles), paced.server.send(TEXT, body)
    wait_until(lambda: len(paced.handles) > n_before and paced.n_draws[0])
    return connection


def hang_up(paced, connection):
    n_places = paced.server.metric("queue_places")
    connection.close()
    wait_until(lambda: paced.server.metric("queue_places") == n_places - 1)
    paced.server.call("/health")  # a turn of the event loop, in which its task ends


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_is_abandoned_in_the_queue_is_never_computed(paced, stream):
    first = start(paced, PACER)
    hang_up(paced, start(paced, LONG | {"stream": stream}))
    paced.permits.release(10_000)
    assert first.getresponse().status == 200
    again = paced.server.call(TEXT, LONG | {"max_tokens": 1}).json
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("n_steps", "is_decoding"), [(3, False), (70, True)], ids=["prefill", "decode"])
def test_one_of_four_leaves_and_the_rest_are_unharmed(paced, stream, n_steps, is_decoding):
    bodies = [PACER | {"prompt": [5] * seed, "seed": seed} for seed in (1, 2, 3)]
    staying, leaving = [start(paced, body) for body in bodies], start(paced, LONG | {"stream": stream})
    paced.permits.release(n_steps)
    wait_until(lambda: paced.n_draws[0] > n_steps)
    hang_up(paced, leaving)
    n_drawn = paced.n_draws[3]
    paced.permits.release(10_000)
    together = [json.load(connection.getresponse())["choices"] for connection in staying]
    assert bool(n_drawn) == is_decoding and paced.n_draws[3] <= n_drawn + 1
    wait_until(lambda: paced.server.metric("pages_in_use") == 0)
    assert together == [paced.server.call(TEXT, body).json["choices"] for body in bodies]
    assert paced.server.call(TEXT, LONG | {"max_tokens": 1}).json["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_client_that_fell_behind_gets_its_backlog_in_parts():
    texts, writes = [f"data: {n}\n\n" for n in range(10_000)], []

    async def events(handles):
        for text in texts:
            yield text

    async def send(message):
        writes.append(message.get("body", b""))

    handle = SimpleNamespace(aresults=asyncio.Event().wait)
    asyncio.run(send_stream(send, SimpleNamespace(events=events), [handle]))
    assert b"".join(writes).decode().removesuffix(":\n\n") == "".join(texts) and max(map(len, writes)) < 10_000
