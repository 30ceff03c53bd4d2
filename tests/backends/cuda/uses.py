"""The engine's features on `device="cuda"`, each against the CPU; and products in every shape of block."""

from dataclasses import replace
from functools import partial

import numpy as np

import pronk
from pronk.backends.common.gpu.kernels import Launch, Product, Rows, stride
from pronk.backends.common.gpu.step import N_TOKENS
from pronk.backends.common.settings import KvType
from pronk.backends.cuda.runner import CudaRunner
from pronk.model.parts import Activation
from tests.backends.builders import Design, random_tensor
from tests.backends.common.gpu.cases import ROUNDED, SMALL
from tests.backends.conformance import EIGHT_BIT, SETTINGS, agrees, assert_close

_GREEDY = {"temperature": 0, "ignore_eos": True}


def logits(path, tokens, adapter=None, **options):
    return pronk.load(path, **options).logits(tokens, adapter=adapter)


def _both(path, **options):
    return pronk.load(path, device="cuda", **options), pronk.load(path, device="cpu", speculate=False)


def prefix_cache_and_batching(path):
    ours, theirs = _both(path, speculate=False)
    start = list(range(5, 38))
    ours.generate(start, max_tokens=1)
    prompts = [[*start, 7], [*start, 200]]
    got, want = (model.generate_many(prompts, max_tokens=2, **_GREEDY) for model in (ours, theirs))
    assert [each.tokens for each in got] == [each.tokens for each in want]
    assert min(each.n_cached_tokens for each in got) >= 32


def speculation(path):
    """The model drafts for itself, so its guesses are right."""
    ours, theirs = _both(path, draft=path)
    got, want = (model.generate([5, 6], max_tokens=4, **_GREEDY).tokens for model in (ours, theirs))
    assert got == want and ours.stats().accepted_tokens


def constraints(path):
    options = {"max_tokens": 3, "temperature": 0, "constraint": pronk.Regex("[0-9]{2}")}
    got, want = (model.generate([5, 6], **options).text for model in _both(path, speculate=False))
    assert got == want and got.isdigit()


def gated_product(form, n_rows, chip=None, n_columns=288):
    """On a chip with one multiprocessor, small matrices get the blocks that large ones would."""
    runner, rng, width = CudaRunner(SMALL.build(), SETTINGS), np.random.default_rng(0), 150
    device, x = runner.device, rng.standard_normal((n_rows, n_columns), np.float32)
    device.chip = chip or replace(device.chip, n_multiprocessors=1)
    gate, up = (random_tensor(rng, form, width, n_columns, n_columns**-0.5) for _ in range(2))
    slabs, matrices = zip(*(runner._space.weights.matrix([tensor])[0] for tensor in (gate, up)), strict=True)
    bits, tiled = x.view(np.uint32), n_rows > device.few_rows
    bits &= 0xFFFF0000
    stored, element = ((bits >> 16).astype(np.uint16), "bf16") if tiled else (x, "f32")
    step, given = device.allocate(64, "i32"), device.allocate(stored.nbytes, element)
    out = device.allocate(n_bytes := 4 * n_rows * stride(width), "f32")
    device.write(step, 0, np.array([n_rows], np.int32))
    device.write(given, 0, stored)
    kernel = Product(Rows(N_TOKENS), slabs, (False, False), tiled, activation=Activation.RELU, gated=True)
    buffers = {"step": step, "x": given, "weights0": matrices[0], "weights1": matrices[1], "out0": out}
    device.start(device.prepare([Launch(kernel, buffers, n_rows)]), out, n_bytes)
    want = np.maximum(x @ gate.to_floats().T, 0) * (x @ up.to_floats().T)
    assert_close(device.fetch().reshape(n_rows, -1)[:, :width], want, ROUNDED if tiled else 1e-4)


def a_layer_of_real_size(form):
    """Blocks, prefetching and the overlap of kernels as a 7B model has them. Repeated steps replay a graph."""
    design = Design((form,), 4096, 11008, 1024, n_layers=1, n_heads=32, n_kv_heads=8, head_size=128)
    run = partial(agrees, design, CudaRunner, tolerance=EIGHT_BIT, kv_type=KvType.F16, max_tokens=512, max_outputs=512)
    run(lengths=(900,), chunks=(512, 200, 100, 40, 20, 4, 2, *[1] * 22))
