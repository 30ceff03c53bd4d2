import ctypes

import numpy as np
import pytest

from pronk.engine.sampling.kernels import NOT_FINITE, NOTHING_ALLOWED
from pronk.engine.sampling.random import first_state, toss
from pronk.engine.sampling.sampler import Rules, Sampler, Sampling
from pronk.jit import address_of

COINS = [0, 2**24 - 1, *np.random.default_rng(0).integers(2**24, size=30).tolist()]
SETTINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0.8),
    Sampling(top_p=0.9),
    Sampling(top_p=0),
    Sampling(top_k=1),
    Sampling(top_k=40, temperature=2),
    Sampling(top_k=300, top_p=0.99),
    Sampling(min_p=0.05),
    Sampling(top_k=20, top_p=0.77, min_p=0.2),
    Sampling(
        top_p=0.83, repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=1, logit_bias={3: 4, 0: -np.inf}
    ),
]


@pytest.fixture(params=["", "portable"], autouse=True)
def isa(request, monkeypatch):
    monkeypatch.setenv("PRONK_ISA", request.param)


def by_the_rules(logits, s, prompt, reply):
    """The tokens that may be drawn, in order, and their running probability."""
    x = logits.astype(np.float64)
    seen, counts = list({*prompt, *reply}), np.bincount(reply, minlength=len(x))
    x[seen] = np.where(x[seen] > 0, x[seen] / s.repetition_penalty, x[seen] * s.repetition_penalty)
    x -= s.presence_penalty * (counts > 0) + s.frequency_penalty * counts
    x[list(s.logit_bias)] += list(s.logit_bias.values())
    if s.temperature == 0:
        return np.array([x.argmax()]), np.ones(1)
    p = np.exp((x - x.max()) / s.temperature)
    order = np.flatnonzero(p)
    if 0 < s.top_k < len(x) or s.top_p < 1 or s.min_p:
        order = order[np.argsort(-p[order], kind="stable")][: s.top_k or None]
        order = order[: np.searchsorted(np.cumsum(p[order]), s.top_p * p[order].sum(), "right") + 1]
        order = order[p[order] >= s.min_p]
    return order, np.cumsum(p[order]) / p[order].sum()


@pytest.mark.parametrize("vocab", [33, 50_001])
@pytest.mark.parametrize("shape", ["peaked", "flat", "tied", "equal", "masked"])
def test_draws_follow_the_rules(vocab, shape):
    rng, sampler = np.random.default_rng(vocab), Sampler(vocab, len(COINS), threads=2)
    normal = rng.standard_normal(vocab)
    # Logits lie on a grid, so that float32 cannot confuse the order of two that differ.
    spread = {"flat": normal / 8, "tied": normal.round(), "equal": normal * 0}.get(shape, normal * 4)
    logits = (np.round(spread * 1024) / 1024).astype(np.float32)
    allowed = rng.random(vocab) < 0.3 if shape == "masked" else np.ones(vocab, bool)
    prompt, reply, before = [int(logits.argmax()), 5], [5, 7, 7], logits.copy()
    for settings in SETTINGS:
        rules = Rules(settings, vocab, prompt, masked=shape == "masked")
        for token in reply:
            rules.see(token)
        if shape == "masked":
            bits = np.packbits(allowed, bitorder="little")
            rules.mask(lambda address, bits=bits: ctypes.memmove(address, bits.tobytes(), len(bits)))
        order, running = by_the_rules(np.where(allowed, logits, -np.inf), settings, prompt, reply)
        for coin, token in zip(
            COINS, sampler.draw([(address_of(logits), rules.address, c) for c in COINS]), strict=True
        ):
            low, high = np.searchsorted(running, [coin / 2**24 - 1e-6, coin / 2**24 + 1e-6], "right")
            assert token in order[low : high + 1], (settings, coin)
    assert (logits == before).all()


@pytest.mark.parametrize("settings", SETTINGS[:3])
def test_bad_rows_are_reported_one_by_one(settings):
    rows = np.zeros((4, 33), np.float32)
    rows[0, 32], rows[1, 0], rows[2], rows[3, 9] = np.nan, np.inf, -np.inf, 1000
    rules, sampler = Rules(settings, 33), Sampler(33, 4, threads=1)
    drawn = sampler.draw([(address_of(row), rules.address, 12345) for row in rows])
    assert drawn == [NOT_FINITE, NOT_FINITE, NOTHING_ALLOWED, 9]
    assert np.isnan([score.logprob for score in sampler.score([(address_of(row), 1, 2) for row in rows[:3]])]).all()


@pytest.mark.parametrize(("vocab", "n_best"), [(33, 0), (33, 50), (50_001, 20)])
def test_scores_are_log_softmax(vocab, n_best):
    logits = np.random.default_rng(1).standard_normal(vocab).astype(np.float32) * 3
    expected, best = logits - np.logaddexp.reduce(logits.astype(np.float64)), np.argsort(-logits)[:n_best].tolist()
    (score,) = Sampler(vocab, 1, threads=1).score([(address_of(logits), int(logits.argmax()), n_best)])
    assert score.logprob == pytest.approx(expected.max(), abs=1e-5)
    assert list(score.top) == best and list(score.top.values()) == pytest.approx(expected[best], abs=1e-5)
    assert not best or score.top[score.token] == score.logprob


def test_the_generator_is_that_of_llama2c():
    state = first_state(42)
    for output in (1456360119, 3359763283, 3393612768):
        coin, state = toss(state)
        assert coin == output >> 8
    assert len({0, *(first_state(seed, sample) for seed in range(3) for sample in range(3))}) == 10
