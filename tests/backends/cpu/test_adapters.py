"""The CPU's adapter and running-mean kernels against the reference back end, and their bits against themselves."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pronk.backends.common.graph import record
from pronk.backends.common.settings import Settings
from pronk.backends.cpu.runner import CpuRunner
from pronk.backends.reference.forward import forward
from pronk.backends.reference.runner import ReferenceRunner
from pronk.errors import UnsupportedError
from pronk.model.adapters.lora import Adapter, Blend, LowRank
from pronk.model.parts import Linear, Mixture, find, rewrite
from pronk.quant.formats import Q4_0, Q8_0
from tests.backends.builders import Design, feed, random_tokens

ODD = Design(width=44, inner=1060, biases=True, gemma=True, windows=(40, None))
SETTINGS = Settings(cache_tokens=1024, max_outputs=256)


def random_adapter(decoder, rank, roles=None, dora=False, n_slots=1):
    rng, updates = np.random.default_rng(rank), {}
    for n, linear in enumerate(find(decoder, Linear)):
        n_out, n_in = linear.weight.shape[:: -1 if linear.role == "token_embd" else 1]
        if linear.expert is None and (roles is None or linear.role in roles):
            down = rng.standard_normal((rank, n_in), np.float32) / n_in**0.5
            up = rng.standard_normal((rank, n_out), np.float32) * (0.3 / rank**0.5)
            stretch = 0.2 * rng.standard_normal(n_out, np.float32) if dora else None
            updates[linear.site] = LowRank(down, up, stretch, n % n_slots)
    return Adapter(updates)


def blends_for(decoder):
    whole, dora = random_adapter(decoder, 19), random_adapter(decoder, 2, dora=True)
    partial = random_adapter(decoder, 70, roles=("attn_q", "ffn_down"))
    return [Blend((partial,), (1.0,)), None, Blend((whole, dora, partial), (0.5, -0.7, 2.0)), Blend((partial,), (0.3,))]


class Choosing:
    """Gives each sequence its blend, and perhaps scalings for each of its positions."""

    def __init__(self, runner, blends, scalings=None):
        self.runner, self.spec, self.blends, self.scalings = runner, runner.spec, blends, scalings

    def submit(self, batch):
        for chunk in batch.chunks:
            chunk.adapter = self.blends[chunk.sequence]
            if self.scalings is not None:
                chunk.scalings = self.scalings[chunk.start : chunk.start + len(chunk.tokens)]
        return self.runner.submit(batch)


@pytest.mark.parametrize("last_only", [False, True])
@pytest.mark.parametrize("design", [ODD, Design(n_experts=4, tied=True)], ids=["odd", "experts"])
def test_a_mixed_batch_matches_the_reference(design, last_only):
    decoder = design.build()
    blends, prompts = blends_for(decoder), [random_tokens(decoder, n, n) for n in (50, 9, 61, 33)]
    ours, theirs = (
        feed(Choosing(kind(decoder, SETTINGS), blends), prompts, [29, 1, 2], last_only=last_only)
        for kind in (CpuRunner, ReferenceRunner)
    )
    assert_allclose(np.concatenate(ours), np.concatenate(theirs), atol=3e-4)
    assert not np.allclose(ours[0][-1], forward(decoder, prompts[0]).logits[-1], atol=0.05)


@pytest.mark.parametrize("design", [ODD, Design(formats=(Q4_0, Q8_0), width=256, inner=640)], ids=["odd", "quantized"])
def test_bits_do_not_depend_on_batch_chunks_or_threads(design):
    decoder = design.build()
    blends, prompts = blends_for(decoder), [random_tokens(decoder, n, n) for n in (50, 9, 61, 33)]
    together = feed(Choosing(CpuRunner(decoder, replace(SETTINGS, threads=2)), blends), prompts, [31, 5])
    for blend, prompt, rows in zip(blends, prompts, together, strict=True):
        alone = Choosing(CpuRunner(decoder, replace(SETTINGS, threads=1)), [blend])
        assert_array_equal(feed(alone, [prompt], [1, 2, 7])[0], rows)


def test_each_token_and_slot_has_its_own_scalings():
    decoder, rng = ODD.build(), np.random.default_rng(0)
    blend = Blend(tuple(random_adapter(decoder, rank, n_slots=5) for rank in (3, 8)), (1.0, 1.0))
    scalings = rng.random((40, 5, 2), np.float32) * (rng.random((40, 5, 2)) < 0.4)  # zeros, as top-k leaves
    prompts = [random_tokens(decoder, 40)]
    whole, stepwise, expected = (
        feed(Choosing(kind(decoder, SETTINGS), [blend], scalings), prompts, [size])[0]
        for kind, size in ((CpuRunner, 40), (CpuRunner, 1), (ReferenceRunner, 13))
    )
    assert_allclose(whole, expected, atol=3e-4)
    assert_array_equal(whole, stepwise)


@pytest.mark.parametrize("last_only", [False, True])
def test_routing_by_a_running_mean_is_causal_across_pages_and_chunks(last_only):
    design = Design(n_experts=3, top_k=1, windows=(40, None), biases=True, gated=False)
    plain = design.build()
    decoder = rewrite(plain, Mixture, lambda mixture: replace(mixture, averaged=True))
    prompts = [random_tokens(decoder, n, n) for n in (100, 37)]
    chunked, stepwise, reference = (
        feed(kind(decoder, SETTINGS), prompts, sizes, last_only=last_only)
        for kind, sizes in ((CpuRunner, [32, 7]), (CpuRunner, [1]), (ReferenceRunner, [11]))
    )
    for n, prompt in enumerate(prompts):
        expected = forward(decoder, prompt).logits[-len(chunked[n]) :]
        assert_allclose(chunked[n], expected, atol=3e-4)
        assert_allclose(reference[n], expected, atol=3e-4)
        assert_array_equal(chunked[n], stepwise[n])
    assert not np.allclose(chunked[0][-1], forward(plain, prompts[0]).logits[-1], atol=0.01)


def test_a_back_end_refuses_an_operation_that_it_lacks():
    graph = record(4, lambda ops, x: ops.running_mean(x, 0))
    with pytest.raises(UnsupportedError, match="the toy back end lacks running_mean"):
        graph.visit(object(), "toy")
