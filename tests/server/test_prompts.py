"""What reaches the engine, from every route that generates."""

import pytest
from starlette.testclient import TestClient

import pronk
from pronk.server.app import create_app
from pronk.server.catalog import Target
from pronk.server.dialects.completions import CompletionBody
from tests.shared import data

BODIES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 9999},
    "/v1/responses": lambda text: {"input": text},
    "/v1/completions": lambda text: {"prompt": f"<s>{text}"},
    "/completion": lambda text: {"prompt": f"<s>{text}"},
}
ENDINGS = ['"finish_reason":"length"', '"stop_reason":"max_tokens"', '"status":"incomplete"', '"stop_type":"limit"']
each_route = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def model():
    """Its tokenizer adds a start token, and its template writes one."""
    template = data("chat-templates/llama3.jinja")
    with pronk.load(data("stories260K/stories260K.bin"), template=template, context=256) as model:
        submit, model.handles = model.submit, []
        model.submit = lambda request: model.handles.append(submit(request)) or model.handles[-1]
        yield model


@pytest.fixture(scope="module")
def post(model):
    client = TestClient(create_app([model]), "http://localhost")
    return lambda path, text, **fields: client.post(path, json=BODIES[path](text) | fields)


@each_route
def test_there_is_one_start_token(model, post, path):
    assert post(path, "Hello", stop=" ").status_code == 200
    prompt = model.handles[-1].prompt
    assert prompt[0] == 1 and prompt.count(1) == 1


@each_route
def test_a_reply_that_fills_the_context_says_so_and_a_longer_prompt_is_refused(model, post, path):
    post(path, "a", stop=" ")
    n_around = len(model.handles[-1].prompt) - 1
    answer = post(path, " ".join("a" * (250 - n_around)), ignore_eos=True)
    assert len(model.handles[-1].prompt) == 250 and any(ending in answer.text for ending in ENDINGS)
    assert len(model.handles[-1].results()[0].tokens) in (6, 7)
    answer = post(path, " ".join("a" * (300 - n_around)), stream=True)
    assert answer.status_code == 400 and "300" in answer.text and "256" in answer.text


@each_route
def test_a_huge_prompt_is_refused_without_being_counted(post, path):
    answer = post(path, "字，" * 400_000)
    assert answer.status_code == 400 and "far more tokens" in answer.text


@each_route
def test_only_requests_of_one_salt_share_the_cache(model, post, path):
    def n_cached(salt):
        assert post(path, "My secret is this. " * 9, stop=" ", cache_salt=salt and path + salt).status_code == 200
        return model.handles[-1].n_cached_tokens

    n_cached(None)
    assert n_cached("mine") == n_cached("yours") == 0 < n_cached("mine")


def test_repeated_stops_are_dropped_before_each_prompt_gets_them(model):
    body = CompletionBody.read({"prompt": ["a", "b"], "stop": ["", "x"] * 999, "stop_token_ids": [5] * 999})
    for request in body.exchange(Target("", model)).requests:
        assert (request.options["stop"], request.options["stop_token_ids"]) == (["", "x"], [5])
