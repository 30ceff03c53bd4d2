"""Logits do not depend on chunking, on what else is in the batch, or on the number of threads."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from pronk.backends.common.settings import KvType
from pronk.backends.cpu.runner import CpuRunner
from pronk.model.runner import Batch, Chunk
from pronk.quant.formats import BF16, IQ4_XS, Q4_0, Q4_K, Q5_1, Q6_K, Q8_0
from tests.backends.builders import Design, feed, random_tokens
from tests.backends.conformance import SETTINGS

WIDE = {"width": 256, "inner": 512, "head_size": 64, "vocab": 999}
DESIGNS = {
    "float32": (Design(width=68, inner=172, n_heads=6, head_size=8, vocab=9999), KvType.F32),
    "mixed": (Design((Q4_0, Q8_0, BF16, Q4_K, Q6_K, Q5_1, IQ4_XS), **WIDE), None),
    "windows": (Design((Q8_0,), **WIDE, windows=(300, 20), gemma=True), KvType.Q8),
    "experts": (Design((Q4_K,), **WIDE, n_experts=4), KvType.F16),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_the_same_tokens_give_the_same_bits(name):
    design, kv_type = DESIGNS[name]
    decoder = design.build()
    tokens = random_tokens(decoder, 560)  # three spans of attention
    settings = replace(SETTINGS, kv_type=kv_type, max_tokens=600, max_outputs=600)
    (whole,) = feed(CpuRunner(decoder, replace(settings, threads=1)), [tokens], [600])
    assert np.isfinite(whole).all()
    for threads, chunks in [(2, [600]), (2, [1]), (1, [1]), (3, [2, 3, 4, 5, 6, 7, 24, 25, 61])]:
        runner = CpuRunner(decoder, replace(settings, threads=threads))
        assert np.array_equal(feed(runner, [tokens], chunks)[0], whole)
    others = [random_tokens(decoder, length, seed=length) for length in (300, 17)]
    assert np.array_equal(feed(runner, [others[0], tokens, others[1]], [33, 1, 90])[1], whole)


def test_rubbish_left_in_a_page_does_not_reach_its_next_owner():
    decoder = Design((BF16,), windows=(5, None)).build()
    for kv_type in (None, *KvType):
        clean, dirty = (CpuRunner(decoder, replace(SETTINGS, kv_type=kv_type)) for _ in range(2))
        for cache in dirty._space.caches.values():
            cache.pool[:] = 0xFF  # NaN in every float type
        tokens = [random_tokens(decoder, 50)]
        assert np.array_equal(feed(dirty, tokens, [3, 1])[0], feed(clean, tokens, [3, 1])[0])


@pytest.mark.parametrize("kv_type", [None, KvType.Q8])
def test_a_rejected_guess_leaves_no_trace_even_if_it_was_nan(kv_type):
    decoder = Design((BF16,), windows=(5, None)).build()
    decoder.embedding.weight.read(0, 1)[:] = 0xFF  # token 0
    plain, guessing = (CpuRunner(decoder, replace(SETTINGS, kv_type=kv_type)) for _ in range(2))
    if not guessing._space.caches[0].form.is_scaled:
        pytest.skip("this processor's default cache is float16")
    pages = [array("i", [0, 1])] * 2
    for start in range(40):
        want, got = (
            runner.submit(Batch([Chunk(0, tokens, start, pages, len(tokens))])).result()[0]
            for runner, tokens in ((plain, [start + 1]), (guessing, [start + 1, 7, 0]))
        )
        assert np.array_equal(got, want)


@pytest.mark.parametrize("form", [Q4_0, Q8_0, Q4_K, BF16])
def test_nan_in_a_weight_reaches_the_logits(form):
    decoder = Design((form,), **WIDE).build()
    decoder.layers[0].attention_norm.gain.read(0, 1).view(np.float32)[0, 7] = np.nan
    (logits,) = feed(CpuRunner(decoder, replace(SETTINGS, kv_type=None)), [[1, 2, 3]], [3])
    assert np.isnan(logits).all()
