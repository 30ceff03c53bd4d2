import shutil

import numpy as np
import pytest

import pronk
from pronk.cluster import load_cluster
from pronk.cluster.replica import Replica
from pronk.cluster.session import ClusterError
from pronk.engine.request import Request
from pronk.errors import CancelledError, ContextError, ModelFileError, OptionError, UnsupportedError
from tests.cluster.support import PROMPT, await_vacancy, kill, long_winded, outcome
from tests.model.adapters.peft_models import lora
from tests.server.process import wait_until

ENDLESS = {"max_tokens": 3000, "ignore_eos": True, "seed": 5, "temperature": 1.0}


@pytest.fixture(scope="module")
def alone():
    with pronk.load(long_winded(), threads=1, device="cpu", adapters={"a": lora("llama").path}) as model:
        yield model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(long_winded(), tmp_path_factory.mktemp("replicas") / "model")


@pytest.fixture(scope="module")
def shared(cluster, folder):
    await_vacancy()
    with load_cluster(folder, replicas=2, threads=1, adapters={"a": lora("llama").path}) as model:
        yield model


@pytest.fixture
def model(shared):
    wait_until(lambda: len(shared.workers) == 2 and not shared.stats().running)
    return shared


def test_replicas_on_two_nodes_answer_as_one_process_does(model, alone):
    assert len({stages[0].node for stages in model.workers}) == 2
    choices = [{}, {"adapter": {"a": 0.5}}, {"constraint": pronk.Regex("[a-f]{9} end")}, {"stop": "e"}]
    choices += [{"logprobs": 2, "prompt_logprobs": 1}, {"max_tokens": 0}]
    requests = [Request(PROMPT[n:], {"max_tokens": 40, "seed": n, **each}, n=2) for n, each in enumerate(choices)]
    handles = [model.submit(request) for request in requests]
    assert list(map(outcome, handles)) == [outcome(alone.submit(request)) for request in requests]
    hello = [{"role": "user", "content": "hello"}]
    assert model.chat(hello, seed=1, max_tokens=9).text == alone.chat(hello, seed=1, max_tokens=9).text
    np.testing.assert_array_equal(model.embed(["ab", PROMPT], adapter="a"), alone.embed(["ab", PROMPT], adapter="a"))
    np.testing.assert_array_equal(model.logits(PROMPT, last=3), alone.logits(PROMPT, last=3))


def test_a_prompt_returns_to_the_replica_that_holds_it(model):
    prompts = [[first, *PROMPT] for first in range(200, 207)]
    assert [each.n_cached_tokens for each in model.generate_many(prompts, max_tokens=2)] == [0] * 7
    assert [model.generate([*each, 7], max_tokens=2).n_cached_tokens for each in prompts[::-1]] == [96] * 7


def test_tokens_travel_seldom_unless_someone_reads_them_as_they_come(model, monkeypatch):
    ask, n_streams = Replica._ask, []

    def noting(replica, method, *arguments, **keywords):
        n_streams.extend(arguments if method == "collect" else ())
        return ask(replica, method, *arguments, **keywords)

    monkeypatch.setattr(Replica, "_ask", noting)
    text = model.generate(PROMPT, **ENDLESS).text
    assert not any(n_streams[1:])  # the first call may come before the caller waits
    assert "".join(model.stream(PROMPT, **ENDLESS)) == text and 1 in n_streams[1:]


def test_cancelling_frees_the_replica(model):
    before, handle = model.stats().generated_tokens, model.submit(Request(PROMPT, ENDLESS, n=8))
    next(iter(handle))
    handle.cancel()
    with pytest.raises(CancelledError):
        handle.results()
    wait_until(lambda: not model.stats().running)
    assert model.stats().generated_tokens - before < 8 * 3000


def test_bad_requests_are_refused_as_they_are_submitted(model):
    with pytest.raises(ContextError):
        model.submit(Request(PROMPT * 50))
    with pytest.raises(OptionError, match="no adapter is named 'b'"):
        model.submit(Request(PROMPT, {"adapter": "b"}))
    with pytest.raises(UnsupportedError, match="logits_function"):
        model.submit(Request(PROMPT, {"logits_function": print}))
    with pytest.raises(OptionError, match="pooling") as refusal:
        model.embed(["a"], pooling="first")
    assert refusal.value.option == "pooling"
    with pytest.raises(ModelFileError, match="on node"):
        model.load_adapter("b", "/no/such/adapter")
    assert list(model.adapters) == ["a"]


def test_a_request_that_a_worker_cannot_read_fails_alone(model):
    class Unreadable(str):
        def __reduce__(self):
            return int, ("not a number",)

    handles = [model.submit(Request(PROMPT, {"max_tokens": 2, "stop": [stop]})) for stop in ("x", Unreadable("x"), "x")]
    with pytest.raises(ValueError, match="not a number"):
        handles.pop(1).results()
    assert all(handle.results() for handle in handles)


def test_a_stream_outlives_both_replicas_with_no_gap_and_no_repeat(model, alone):
    for each in (model, alone):
        each.load_adapter("late", lora("llama", 2).path)  # so a restarted replica must be told of it
    options = {**ENDLESS, "adapter": "late", "logprobs": 1, "prompt_logprobs": 1, "frequency_penalty": 0.01}
    handle, workers = model.submit(request := Request(PROMPT, options, n=3)), model.workers
    next(iter(handle))
    for stages in workers:
        kill(stages[0])
    assert not handle.done
    assert outcome(handle) == outcome(alone.submit(request))
    assert not any(stages in workers for stages in model.workers)
    model.unload_adapter("late")
    assert list(model.adapters) == ["a"]


def test_an_adapter_that_keeps_replicas_down_can_be_unloaded(model, tmp_path):
    model.load_adapter("gone", copy := shutil.copytree(lora("llama").path, tmp_path / "gone"))
    shutil.rmtree(copy)
    for stages in model.workers:
        kill(stages[0])
    with pytest.raises(ClusterError, match=r"no replica is left.*gone"):
        model.generate(PROMPT, **ENDLESS)
    with pytest.raises(ClusterError, match="no replica is serving"):
        model.load_adapter("b", lora("llama").path)
    model.unload_adapter("gone")
    wait_until(lambda: model.workers)
    assert list(model.adapters) == ["a"] and model.generate(PROMPT, max_tokens=1, adapter="a").finish_reason


def test_requests_fail_while_no_replica_can_restart_and_then_recover(model, alone, folder):
    hidden = folder.rename(folder.with_name("hidden"))
    for stages in model.workers:
        kill(stages[0])
    with pytest.raises(ClusterError, match=r"no replica is left.*no such file"):
        model.generate(PROMPT, **ENDLESS)
    hidden.rename(folder)
    wait_until(lambda: model.workers)
    assert model.generate(PROMPT, seed=1, max_tokens=9).tokens == alone.generate(PROMPT, seed=1, max_tokens=9).tokens
