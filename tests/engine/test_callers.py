"""Stops, failures, threads, asyncio, forks and clean-up, as a caller of Model sees them."""

import asyncio
import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pronk
from pronk.engine.constraints import Matcher
from pronk.engine.request import Request
from pronk.engine.sampling.sampler import Rules
from pronk.errors import CancelledError, ContextError, NumericError, OptionError
from tests.engine.fakes import FakeRunner, model_of, spec, tokenizer
from tests.shared import data

SEEDED = {"max_tokens": 40, "seed": 42, "ignore_eos": True}


def stories(**options):
    return pronk.load(data("stories260K/stories260K.bin"), tokenizer=data("stories260K/tok512.bin"), **options)


@pytest.mark.parametrize(("name", "options"), [("greedy_256", {"temperature": 0}), ("seed133742", {"seed": 133742})])
@pytest.mark.parametrize("drafted", [False, True])
def test_the_published_stories(name, options, drafted):
    model = stories(speculate=False, draft=data("stories260K/stories260K.bin")) if drafted else stories()
    assert model.generate("", max_tokens=256, **options).text == data(f"stories260K/expected_{name}.txt").read_text()
    stats = model.stats()
    assert not drafted or stats.accepted_tokens == stats.drafted_tokens > 200


@pytest.mark.parametrize(
    ("script", "options", "text", "reason", "stop"),
    [
        ("🦙".encode(), {"max_tokens": 4}, "🦙", "length", None),
        (b"a\xffb", {"max_tokens": 3}, "a\ufffdb", "length", None),
        (b"\xf0\x9f", {"max_tokens": 2}, "\ufffd", "length", None),
        (b"aENDb", {"stop": "END"}, "a", "stop", "END"),
        (b"aEND", {"stop": "END", "max_tokens": 4}, "a", "stop", "END"),
        (b"aEN", {"stop": ["END"]}, "aEN", "stop", 2),
        (b"ab", {"stop_token_ids": [ord("b") + 3]}, "a", "stop", ord("b") + 3),
        (b"a", {"ignore_eos": True, "max_tokens": 2}, "a", "length", None),
        (b"a", {"max_tokens": 0}, "", "length", None),
    ],
)
def test_endings(script, options, text, reason, stop):
    model = model_of(FakeRunner(spec(), dict(enumerate([*(byte + 3 for byte in script), 2], start=1))))
    out = model.generate([300], **options)
    assert (out.text, out.finish_reason, out.stop) == (text, reason, stop)
    assert "".join(model.stream([300], **options)) == text


def test_a_special_token_can_be_shown_or_be_a_stop_string():
    model, spelling = model_of(FakeRunner(spec(), {1: 1})), tokenizer().token_bytes(1).decode()
    assert model.generate([300], max_tokens=1).text == ""
    assert model.submit(Request([300], {"max_tokens": 1}, show_special=[1])).results()[0].text == spelling
    assert model.generate([300], stop=spelling).stop == spelling


def test_the_context_is_a_limit_that_is_reported():
    model = model_of(FakeRunner(spec()))
    out = model.generate([300] * 250, ignore_eos=True)
    assert (len(out.tokens), out.finish_reason) == (6, "length")
    with pytest.raises(ContextError, match=r"300.*256"):
        model.generate([300] * 300)


def test_prompt_scores_match_the_logits_when_the_prompt_is_cached():
    model, prompt = model_of(FakeRunner(spec())), list(range(300, 400))
    model.generate(prompt, max_tokens=0)
    assert model.generate(prompt, max_tokens=0).n_cached_tokens == 96
    first, *scores = model.generate(prompt, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    logits = model.logits(prompt)
    expected = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[range(99), prompt[1:]]
    assert first is None and [score.logprob for score in scores] == pytest.approx(expected, abs=1e-4)


def test_embeddings_and_generation_take_turns():
    model, prompt = model_of(FakeRunner(spec())), list(range(300, 400))
    expected, mean = model.generate([300], **SEEDED), -model.logits(prompt).mean(0)
    handle = model.submit(Request([300], SEEDED))
    assert model.embed([prompt])[0] == pytest.approx(mean / np.linalg.norm(mean), abs=1e-6)
    assert handle.results() == [expected]


def test_forced_text_takes_one_step():
    for logprobs in (None, 0):
        runner = FakeRunner(spec())
        out = model_of(runner).generate([300], constraint=pronk.Regex("[AB] and so they went [AB]"), logprobs=logprobs)
        assert len(out.tokens) > len(runner.batches) + 2


def test_a_failure_stays_with_its_request():
    def refuse_adapters(batch):
        if any(chunk.adapter for chunk in batch.chunks):
            raise KeyError("adapter")

    runner = FakeRunner(spec())
    model, runner.before_step = model_of(runner), refuse_adapters
    expected = model.generate([300], **SEEDED)
    bad = [
        (ZeroDivisionError, Request([300], {"logits_function": lambda ids, logits: 1 // (len(ids) < 3) * logits})),
        (NumericError, Request([300], {"logits_function": lambda _, logits: logits * np.nan})),
        (OptionError, Request([300], {"logits_function": lambda _, logits: logits.fill(-np.inf)})),
        (OptionError, Request([300], {"logits_function": lambda _, logits: logits[:3]})),
        (pronk.Error, Request([300], {"logits_function": lambda *_: model.generate([300])})),
        (KeyError, Request([300], {"adapter": 7})),
    ]
    good, handles = model.submit(Request([300], SEEDED)), [model.submit(request) for _, request in bad]
    assert good.results() == [expected]
    for (kind, _), handle in zip(bad, handles, strict=True):
        with pytest.raises(kind):
            handle.results()
    assert model.stats().pages_in_use == 0


@pytest.mark.parametrize("method", ["generate", "logits", "embed"])
def test_pages_that_may_hold_nan_are_not_shared(method):
    model, prompt = model_of(runner := FakeRunner(spec())), [300] * 70
    runner._row = lambda *_: np.full(runner.spec.vocab_size, np.nan)
    with pytest.raises(NumericError):
        getattr(model, method)([prompt] if method == "embed" else prompt)
    del runner._row
    assert [model.generate(prompt, max_tokens=1).n_cached_tokens for _ in range(2)] == [0, 64]


def test_abandoned_requests_stop():
    runner = FakeRunner(spec())
    model = model_of(runner)
    stream = model.stream([300], **SEEDED)
    next(stream)
    (queued := model.submit(Request([301] * 40))).cancel()
    del stream
    assert model.stats().pages_in_use == 0
    runner.batches.clear()
    model.generate([300], max_tokens=1)
    assert runner.batches == [[(0, 1)]]
    with pytest.raises(CancelledError):
        queued.results()


@pytest.mark.parametrize("n_steps", [1, 20], ids=["in its prompt", "in its reply"])
def test_cancelling_one_of_four_harms_no_other(n_steps):
    requests = [Request([300 + n] * (5 if n else 200), SEEDED) for n in range(5)]
    model = model_of(FakeRunner(spec()))
    victim, *others = [model.submit(request) for request in requests[:4]]
    model.generate([310], max_tokens=n_steps, ignore_eos=True)
    assert not victim.done and bool(victim.deltas) == (n_steps > 1)
    victim.cancel()
    for request, handle in zip(requests[1:], [*others, model.submit(requests[4])], strict=True):
        assert handle.results() == model_of(FakeRunner(spec())).submit(request).results()
    assert model.stats().pages_in_use == 0


def test_a_seed_holds_beside_requests_that_have_none():
    model, seeded = stories(), Request("Once", {"seed": 42, "temperature": 0.8})
    pairs = [model.generate_many(["Once", seeded], max_tokens=60) for _ in range(4)]
    assert len({unseeded.text for unseeded, _ in pairs}) > 1
    assert len({out.text for _, out in pairs}) == 1


def test_only_requests_with_the_same_salt_share_pages():
    model, salts = model_of(FakeRunner(spec())), [None, "a", "b", "a", None]
    results = [model.generate([300] * 70, cache_salt=salt, **SEEDED) for salt in salts]
    assert [out.n_cached_tokens for out in results] == [0, 0, 0, 64, 64]
    assert len({out.text for out in results}) == 1


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 5, "min_p": 0}, {"top_p": 1}])
def test_a_mask_is_skipped_only_where_it_would_change_nothing(options, monkeypatch):
    def stories_and_masks():
        masks.clear()
        constraint = pronk.Regex("[a-su-zA-Z ,.]{100,150}")
        return model.sample("Once", 8, constraint=constraint, seed=1, max_tokens=100, **options), len(masks)

    model, masks, fill = stories(), [], Matcher.fill_mask
    monkeypatch.setattr(Matcher, "fill_mask", lambda *given: masks.append(fill(*given)))
    lazily, n_masks = stories_and_masks()
    monkeypatch.setattr(Rules, "try_unmasked", lambda _: False)
    always, n_tokens = stories_and_masks()
    assert lazily == always
    assert options == {"top_p": 1} or 0 < n_masks < 0.7 * n_tokens


def test_threads_and_coroutines_share_batches():
    runner = FakeRunner(spec())
    model = model_of(runner, speculate=True)
    expected = [model.generate([300 + n], **SEEDED).text for n in range(4)]
    all_queued = threading.Event()
    runner.before_step = lambda _: all_queued.wait()

    async def streamed(prompt):
        return "".join([piece async for piece in model.astream(prompt, **SEEDED)])

    async def whole(prompt):
        return (await model.agenerate(prompt, **SEEDED)).text

    async def release():  # runs only if the loop is free while a step is held up
        while (stats := model.stats()).queued + stats.running < 4:
            await asyncio.sleep(0.001)
        all_queued.set()

    async def main(pool):
        loop = asyncio.get_running_loop()
        first = loop.run_in_executor(pool, lambda: model.generate([300], **SEEDED).text)
        second = loop.run_in_executor(pool, lambda: "".join(model.stream([301], **SEEDED)))
        return await asyncio.gather(first, second, streamed([302]), whole([303]), release())

    with ThreadPoolExecutor(2) as pool:
        assert asyncio.run(main(pool))[:4] == expected
    assert max(map(len, runner.batches)) == 4


def test_generate_many_reads_its_input_lazily():
    model, prompts = model_of(FakeRunner(spec())), iter([300 + n % 9] for n in range(100_000))
    results = model.generate_many(prompts, max_tokens=3, seed=1)
    assert [next(results) for _ in range(9)] == [model.generate([300 + n], max_tokens=3, seed=1) for n in range(9)]
    assert len(list(prompts)) > 99_000


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_generates():
    model, context = stories(threads=2), multiprocessing.get_context("fork")
    expected, (receiver, sender) = asyncio.run(model.agenerate("Once", **SEEDED)).text, context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(model.generate("Once", **SEEDED).text), daemon=True)
    child.start()
    assert receiver.poll(120) and receiver.recv() == expected
    child.join()


@pytest.mark.parametrize("closed", [False, True])
def test_a_model_is_freed_without_the_garbage_collector(closed):
    runner = FakeRunner(spec())
    model, alive = model_of(runner, speculate=True, draft=runner), weakref.ref(runner)
    del runner
    gc.disable()
    try:
        model.embed([[300]]), model.generate([300], max_tokens=9, logprobs=1), model.generate_many([[300]], **SEEDED)
        if closed:
            handle = model.submit(Request([300]))
            model.close()
            assert handle.done
        else:
            del model
        assert alive() is None
    finally:
        gc.enable()
