"""Whatever else happens, a request gets the tokens and log-probabilities that it would get alone."""

import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import pronk
from pronk.engine.request import Request, Resume
from tests.engine.fakes import FakeRunner, model_of, spec
from tests.shared import data

SPECS = {
    "paged": spec(n_pages=9),
    "windows": spec(windows=(None, 40), n_pages=9),
    "only a window": spec(windows=(20,), n_pages=4),
    "contiguous": spec(windows=()),
    "pipeline": spec(windows=(None, 40), n_pages=10, depth=3),
    "longrope": spec(n_pages=12, short_context=70),
}


def random_requests(rng, count, adapters=(None,)):
    stems = [[rng.randrange(300, 312) for _ in range(120)] for _ in range(2)]
    for _ in range(count):
        options = {
            "max_tokens": rng.choice([0, 1, 20, 60]),
            "seed": rng.randrange(99),
            "logprobs": rng.choice([None, 2]),
        }
        options |= rng.choice([{"temperature": 0}, {"top_p": 0.9}, {"top_k": 3, "frequency_penalty": 0.2}, {}])
        options |= rng.choice(
            [{}, {}, {"prompt_logprobs": 1}, {"constraint": pronk.Regex("([a-z]{1,4} and then ){3}")}]
        )
        prompt = rng.choice(stems)[: rng.choice([1, 32, 33, 64, 65, 100])] + [5] * rng.randrange(3)
        yield Request(prompt, options | {"adapter": rng.choice(adapters)}, n=rng.choice([1, 1, 2]))


def answer(handle):
    return [replace(result, n_cached_tokens=0) for result in handle.results()]


def run_mixed(model, requests, rng):
    """Yields the answers of those that were not cancelled."""
    live = []
    for request in requests:
        live.append((request, model.submit(request)))
        for _ in range(rng.randrange(6)):
            next(rng.choice(live)[1].steps(), None)
        if len(live) > 1 and rng.random() < 0.2:
            live.pop(rng.randrange(len(live) - 1))[1].cancel()
    for request, handle in live:
        yield request, answer(handle)
    model.generate([1], max_tokens=4)  # lands any batch that holds only cancelled requests


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", SPECS)
def test_mixed_traffic_on_a_fake_runner(kind, seed):
    rng, runner = random.Random(seed), FakeRunner(SPECS[kind])
    model = model_of(runner, speculate=seed != 1, draft=FakeRunner(SPECS[kind]) if seed % 2 else None)
    for request, got in run_mixed(model, random_requests(rng, 24, adapters=(None, None, 7)), rng):
        assert got == answer(model_of(FakeRunner(replace(SPECS[kind], depth=1))).submit(request))
    stats = model.stats()
    assert (stats.pages_in_use, stats.running, stats.queued, runner.contiguous) == (0, 0, 0, {})
    assert stats.accepted_tokens
    assert seed == 1 or stats.accepted_tokens < stats.drafted_tokens  # there, the only guesser is the model's twin


def test_mixed_traffic_on_the_cpu():
    source, rng = data("stories260K/stories260K.bin"), random.Random(0)
    model = pronk.load(source, tokenizer=data("stories260K/tok512.bin"), cache_tokens=192)
    alone = pronk.load(source, tokenizer=data("stories260K/tok512.bin"), speculate=False)
    crowd = Request([1], {"max_tokens": 150, "seed": 1, "ignore_eos": True}, n=3)  # outgrows the cache together
    for request, got in run_mixed(model, [*random_requests(rng, 100), crowd], rng):
        # Scoring the prompt keeps the prefix cache from answering.
        cold = answer(alone.submit(replace(request, options={"prompt_logprobs": 0} | request.options)))
        scored = "prompt_logprobs" in request.options
        assert got == [each if scored else replace(each, prompt_logprobs=None) for each in cold]
    stats = model.stats()
    assert stats.preemptions and stats.cached_tokens and stats.accepted_tokens and not stats.pages_in_use


@pytest.mark.parametrize("kind", ["windows", "contiguous", "pipeline"])
def test_ctrl_c_at_any_line_of_a_step(kind):
    rng = random.Random(1)
    requests = list(random_requests(rng, 10))
    expected = [answer(model_of(FakeRunner(SPECS[kind])).submit(request)) for request in requests]
    model = model_of(FakeRunner(SPECS[kind]), speculate=True, draft=FakeRunner(SPECS[kind]))
    handles, n_interrupts = [model.submit(request) for request in requests], 0

    def interrupt(frame, event, _):
        nonlocal lines_left
        file = Path(frame.f_code.co_filename)
        if file.parent.name not in ("engine", "sampling") or file.stem in (
            "driver",
            "handle",
            "fakes",
            "test_same_answer",
        ):
            return None
        lines_left -= event == "line"
        if not lines_left:
            raise KeyboardInterrupt
        return interrupt

    for handle in handles:
        while not handle.done:
            lines_left, tracer = rng.randrange(1, 4000 + 20 * n_interrupts), sys.gettrace()
            sys.settrace(interrupt)
            try:
                handle.results()
            except KeyboardInterrupt:
                n_interrupts += 1
            finally:
                sys.settrace(tracer)
    assert n_interrupts > 10
    assert list(map(answer, handles)) == expected
    assert model.stats().pages_in_use == 0


def test_resuming_elsewhere_leaves_no_gap_and_no_repeat():
    for request in random_requests(random.Random(2), 12):
        request = replace(request, n=1, options=request.options | {"stop": "ing zz"})
        whole, deltas = answer(handle := model_of(FakeRunner(spec()), speculate=True).submit(request))[0], list(handle)
        for cut in range(1, len(deltas), 5):
            tokens = [token for delta in deltas[:cut] for token in delta.tokens]
            resumed = replace(request, resume=Resume(tokens, deltas[cut - 1].random_state))
            (rest,) = model_of(FakeRunner(spec())).submit(resumed).results()
            assert tokens + rest.tokens == whole.tokens
            assert "".join(delta.text for delta in deltas[:cut]) + rest.text == whole.text


def test_longrope_recomputes_a_request_that_outgrows_the_short_context():
    model = model_of(FakeRunner(spec(short_context=32)), speculate=True)
    prompt = [300] * 30
    out = model.generate(prompt, max_tokens=11, temperature=0, logprobs=0)
    for n in (0, 2, 3, 10):
        fresh = model_of(FakeRunner(spec(short_context=32)))
        assert fresh.generate(prompt + out.tokens[:n], max_tokens=1, temperature=0, logprobs=0).logprobs == [
            out.logprobs[n]
        ]
