"""The application around something other than a `Model`."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

import pronk
from pronk.server.app import create_app
from pronk.server.catalog import Servable
from tests.tiny import tiny_model

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9, "ignore_eos": True}


class Failing:
    """Has only what `Servable` names, and gives NaN at the fourth token."""

    def __init__(self, model):
        self._model = model

    def __getattr__(self, name):
        assert name in vars(Servable)
        return getattr(self._model, name)

    def submit(self, request):
        def spoil(ids, logits):
            return logits * float("nan") if len(ids) == len(request.prompt) + 3 else logits

        return self._model.submit(replace(request, options=request.options | {"logits_function": spoil}))


@pytest.mark.parametrize(
    ("path", "body", "last_event"),
    [
        ("/v1/chat/completions", HELLO, 'data: {"error":{"message":'),
        ("/v1/messages", HELLO, 'event: error\ndata: {"type":"error","error":'),
        ("/v1/responses", {"input": "Hello", "ignore_eos": True}, "event: response.failed\n"),
    ],
)
def test_a_failure_after_the_start_is_told_in_the_dialect(path, body, last_event):
    with pronk.load(tiny_model("llama").path) as model:
        client = TestClient(create_app([Failing(model)]), "http://localhost")
        whole, streamed = client.post(path, json=body), client.post(path, json=body | {"stream": True})
        assert "pronk_queue_places 0.0" in client.get("/metrics").text
    assert (whole.status_code, streamed.status_code) == (500, 200)
    *earlier, last = streamed.text.strip().split("\n\n")
    assert earlier and last.startswith(last_event) and "NaN" in last and "NaN" in whole.text


def test_large_bodies_are_tokenized_one_at_a_time():
    n_inside, counts = 0, []

    def encode(text):
        nonlocal n_inside
        counts.append(n_inside := n_inside + 1)
        time.sleep(0.05)
        n_inside -= 1
        return []

    model = SimpleNamespace(name="m", adapters={}, longest_sequence=1, tokenizer=SimpleNamespace(encode=encode))
    client = TestClient(create_app([model]), "http://localhost")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda text: client.post("/tokenize", json={"prompt": text}), ["a" * 2**20] * 4))
    assert counts == [1] * 4
