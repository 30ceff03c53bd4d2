"""What a GPU back end must do beyond the conformance suite. Each case takes `make(decoder, settings)`, as those do."""

import gc
import os
from array import array
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pronk.backends.common.gpu import cache, step, weights
from pronk.backends.common.gpu.kernels import SHORTLIST_FLOATS, Launch, Product, Rows, stride
from pronk.backends.common.settings import KvType
from pronk.backends.reference.forward import forward
from pronk.backends.reference.runner import ReferenceRunner
from pronk.engine.sampling.sampler import Rules, Sampler, Sampling
from pronk.jit import address_of
from pronk.model.adapters.lora import Blend
from pronk.model.parts import Activation, Mixture, rewrite
from pronk.model.runner import Batch, Chunk, Cut
from pronk.quant.formats import BF16, F16, Q4_0, Q8_0
from pronk.quant.tensor import Tensor
from tests.backends.builders import KERNEL_FORMATS, Design, feed, random_tensor, random_tokens
from tests.backends.conformance import CASES, EXACT, SETTINGS, agrees, assert_close
from tests.backends.cpu.test_adapters import Choosing, random_adapter

SMALL = Design(width=32, inner=32, vocab=70, n_layers=1, n_heads=2, n_kv_heads=1)
STARCODER2 = replace(SMALL, formats=(Q8_0,), biases=True, gated=False, activation=Activation.GELU_TANH, windows=(5,))
ROUNDED = 0.02  # operands may be bfloat16 or bytes


def batch_of(tokens, n_outputs=1, page=0, start=0):
    return Batch([Chunk(0, tokens, start, [array("i", [page] * (1 + (start + len(tokens)) // 32))], n_outputs)])


def like_the_reference(make, decoder, blends, lengths, chunks, tolerance, scalings=None, **options):
    prompts = [random_tokens(decoder, length, length) for length in lengths]
    ours, theirs = (
        np.concatenate(feed(Choosing(kind(decoder, SETTINGS), blends, scalings), prompts, chunks, **options))
        for kind in (make, ReferenceRunner)
    )
    assert_close(ours, theirs, tolerance)
    return ours


def product(form, make, tiled=(False, True), tolerance=1e-5):
    """One product by itself: far quicker than a model, and tight enough to see a single wrong bit."""
    runner, rng = make(SMALL.build(), SETTINGS), np.random.default_rng(0)
    device, tensor, x = runner.device, random_tensor(rng, form, 21, 512), rng.standard_normal((2, 512), np.float32)
    ((slab, matrix),) = runner._space.weights.matrix([tensor])
    buffers = {"weights0": matrix, "step": device.allocate(64, "i32"), "x": device.allocate(x.nbytes, "f32")}
    device.write(buffers["step"], 0, np.array([len(x)], np.int32))
    device.write(buffers["x"], 0, x)
    for is_tiled in tiled:
        out = device.allocate(len(x) * stride(21) * 4, "f32")
        launch = Launch(Product(Rows(step.N_TOKENS), (slab,), (False,), is_tiled), {**buffers, "out0": out}, len(x))
        device.start(device.prepare([launch]), out, len(x) * stride(21) * 4)
        got = device.fetch().reshape(len(x), -1)[:, :21]
        assert_close(got, x @ tensor.to_floats().T, 0.005 if is_tiled else tolerance)


def blends_of_adapters(make):
    """Every map is adapted, the embedding and the head too; the output rows are not the token rows."""
    decoder = replace(SMALL, biases=True).build()
    whole, dora = random_adapter(decoder, 2), random_adapter(decoder, 1, dora=True)
    wide = random_adapter(decoder, 17, roles=("attn_output",))
    like_the_reference(make, decoder, [None, Blend((whole, dora), (0.5, -0.7))], (1, 2), [2], EXACT, last_only=True)
    like_the_reference(make, decoder, [Blend((wide,), (1.0,))], (2,), [2], EXACT)


def quantized_starcoder2_with_lora_and_xlora(make):
    decoder = STARCODER2.build()
    plain_adapter, *adapters = (random_adapter(decoder, n + 1, ("attn_v", "ffn_up"), n_slots=n + 1) for n in range(3))
    scalings = 2 * np.random.default_rng(0).random((10, 3, 2), np.float32)
    lora = like_the_reference(make, decoder, [Blend((plain_adapter,), (1.0,))], (10,), [9, 1], ROUNDED)
    xlora = like_the_reference(make, decoder, [Blend(tuple(adapters), (1.0, 1.0))], (10,), [9, 1], ROUNDED, scalings)
    plain = forward(decoder, random_tokens(decoder, 10, 10)).logits
    assert min(np.abs(lora - plain).mean(), np.abs(xlora - lora).mean()) > 3 * ROUNDED


def quantized_starcoder2_with_anymoe(make):
    plain = replace(STARCODER2, n_experts=3, top_k=1).build()
    decoder = rewrite(plain, Mixture, lambda mixture: replace(mixture, averaged=True))
    ours = like_the_reference(make, decoder, [None], (34,), [32, 1], ROUNDED)
    assert np.abs(ours - forward(plain, random_tokens(plain, 34, 34)).logits).mean() > 3 * ROUNDED


def adapters_come_and_go(make):
    decoder = SMALL.build()
    ours, theirs = make(decoder, SETTINGS), ReferenceRunner(decoder, SETTINGS)
    kept = Blend((random_adapter(decoder, 1, ["attn_v"]),), (1.0,))
    for rank in (2, 0, 3, 0):  # 3 takes the place of 2, which has died by then
        blend = Blend((random_adapter(decoder, rank, ["attn_v"]),), (1.0,)) if rank else kept
        got, want = (feed(Choosing(runner, [blend]), [[5]], [1])[0] for runner in (ours, theirs))
        assert_close(got, want, EXACT)
        del blend
        gc.collect()
    assert ours._space.adapters._n_admitted == 2


def split_attention_over_a_growing_cache(make):
    decoder = replace(SMALL, windows=(66,)).build()
    tokens = random_tokens(decoder, 71)
    with patch.object(step, "_KEYS_PER_SPLIT", 32), patch.object(cache, "_FIRST_PAGES", 1):
        runner, rows = make(decoder, SETTINGS), []
        for start, stop in ((0, 30), (30, 70), (70, 71)):
            chunk = Chunk(0, tokens[start:stop], start, [array("i", [9, 50, 2])], stop - start)
            rows.append(runner.submit(Batch([chunk])).result().copy())
    assert_close(np.concatenate(rows), forward(decoder, tokens).logits, EXACT)
    assert runner._space.cache.n_pages == 4


def matrices_larger_than_a_buffer(make):
    """The limit is lowered only for cutting up the weights, as the other buffers here are larger still."""
    design = replace(SMALL, formats=(Q4_0,), inner=64, n_heads=4, biases=True, n_experts=2, tied=True)
    with patch.object(weights, "_rows_within", lambda n_bytes, tensor: 32):
        agrees(design, make, lengths=(10,), chunks=(9, 1), tolerance=ROUNDED)


def shortlisted_rows(make):
    """The sampler draws the same tokens from a shortlist as from the whole row, which is read only if it must be."""
    decoder, vocab = replace(SMALL, vocab=2503).build(), 5006
    table = 4 * decoder.head.weight.to_floats()
    twice = replace(decoder.head, weight=Tensor.from_floats("head", np.concatenate([table, table])))  # so all are tied
    runner, sampler = make(replace(decoder, head=twice), SETTINGS), Sampler(vocab, 128, 1)
    whole = runner.submit(batch_of([3, 4], 2)).result().copy()

    def draws(rows, cut):
        rules = Rules(Sampling(*cut), vocab)
        return sampler.draw([(address_of(row), rules.address, n << 18) for row in rows for n in range(64)])

    short = [Cut(0, 0, 1, 0), Cut(2, 40, 0.95, 0.01), Cut(1.2, 0, 0.8, 0), Cut(1.5, 0, 1, 0.02), Cut(3, 0, 0.05, 0)]
    for cut in (*short, Cut(5, 0, 0.9, 0), Cut(5, 3000, 1, 0), Cut(9, 0, 1, 0.01)):
        before = runner.timings.read_bytes
        rows = runner.submit(replace(batch_of([3, 4], 2), cuts=[cut])).result()
        assert draws(rows, cut) == draws(whole, cut), cut
        if cut.top_p < 1 and not cut.top_k:
            assert_allclose(*(np.logaddexp.reduce(each / cut.temperature, 1, float) for each in (rows, whole)), 1e-5)
        assert runner.timings.read_bytes - before == 2 * 4 * (SHORTLIST_FLOATS + vocab * (cut not in short)), cut


def nan_stays_in_its_own_request(make):
    decoder = replace(SMALL, width=20, inner=12, n_experts=3, vocab=4700).build()
    table = decoder.embedding.weight.to_floats()
    table[0] = np.nan
    decoder = replace(decoder, embedding=replace(decoder.embedding, weight=Tensor.from_floats("table", table)))
    runner = make(decoder, SETTINGS)
    assert np.isnan(runner.submit(replace(batch_of([0] * 9), cuts=[Cut(0, 0, 1, 0)])).result()).any()
    runner.submit(batch_of([0]))  # and its result is never fetched, as after Ctrl-C
    assert_close(runner.submit(batch_of([1, 2], 2)).result(), forward(decoder, [1, 2]).logits, EXACT)


def a_program_runs_again_on_new_input(make):
    """On CUDA, the second run captures a graph and the third replays it."""
    agrees(SMALL, make, lengths=(4,), chunks=(1,))


def pages_outside_the_cache_are_refused(make):
    runner = make(SMALL.build(), SETTINGS)
    for page in (-1, runner.spec.cache_groups[0].n_pages):
        with pytest.raises(ValueError, match="outside the cache"):
            runner.submit(batch_of([1], page=page))


def dispatches_for_a_token(make):
    """In a layer, past the length at which attention is split. The embedding, the last norm and the head add three."""
    fuses = make(SMALL.build(), SETTINGS).device.fuses
    usual_lora = ("attn_q", "attn_v")
    for design, roles, fused, plain in (
        (SMALL, (), 6, 7),
        (replace(SMALL, gemma=True, head_norms=True), (), 8, 9),
        (replace(SMALL, n_experts=3), (), 8, 10),
        (SMALL, ("attn_k", "attn_output", *usual_lora), 8, 17),
    ):
        runner, batch = make(decoder := design.build(), SETTINGS), batch_of([1], start=200)
        batch.chunks[0].adapter = Blend((random_adapter(decoder, 1, roles),), (1.0,)) if roles else None
        with patch.object(runner.device, "prepare"), patch.object(runner.device, "start"):
            runner.submit(batch)
        assert runner.timings.dispatches - 3 - design.gemma == (fused if fuses else plain)


def _small(lengths=(10,), chunks=(9, 1), tolerance=ROUNDED, kv_type=KvType.F32, **changes):
    return partial(
        agrees, replace(SMALL, **changes), lengths=lengths, chunks=chunks, tolerance=tolerance, kv_type=kv_type
    )


ALL_CASES = {
    **CASES,
    **{f"product in {form.name}": partial(product, form) for form in KERNEL_FORMATS},
    "gate and up of different kinds": _small(formats=(F16, Q4_0, BF16), biases=True),
    "rows longer than a block of columns": _small(formats=(Q4_0,), width=2080, vocab=8, gated=False),
    **{
        case.__name__.replace("_", " "): case
        for case in (
            blends_of_adapters,
            quantized_starcoder2_with_lora_and_xlora,
            quantized_starcoder2_with_anymoe,
            adapters_come_and_go,
            split_attention_over_a_growing_cache,
            matrices_larger_than_a_buffer,
            shortlisted_rows,
            nan_stays_in_its_own_request,
            a_program_runs_again_on_new_input,
            pages_outside_the_cache_are_refused,
            dispatches_for_a_token,
        )
    },
}

# Software takes minutes over these, and the products and the split attention above run the same kernel code.
_SLOW = {form.name for form in KERNEL_FORMATS} | {"long sequences"}


def skip_if_slow(name, is_software, also_slow=()):
    if is_software and (name in _SLOW or name in also_slow) and not os.environ.get("PRONK_TEST_SLOW"):
        pytest.skip("slow without a GPU; set PRONK_TEST_SLOW=1")
