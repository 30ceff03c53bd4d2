"""No kernel reads or writes outside its buffers: each ends at a page that cannot be touched."""

import ctypes
import faulthandler
import mmap
import multiprocessing
import re
import sys
from array import array
from dataclasses import replace
from itertools import cycle
from math import prod
from pathlib import Path

import numpy as np
import numpy.ma  # now, because it inspects np.zeros
import pytest

import pronk
from pronk import Error
from pronk.backends.common import xlora
from pronk.backends.common.settings import KvType, Settings
from pronk.backends.cpu.runner import CpuRunner
from pronk.backends.cpu.weights import Weights
from pronk.engine.sampling.sampler import Rules, Sampler, Sampling
from pronk.jit import Call, Plan, Team, address_of
from pronk.model.adapters.lora import Adapter, Blend, LowRank
from pronk.model.parts import Mixture, rewrite
from pronk.model.runner import Batch, Chunk
from pronk.quant.encode import convert
from pronk.quant.formats import BF16, F16, IQ4_XS, Q4_0, Q4_K, Q8_0
from tests.backends.builders import KERNEL_FORMATS, Design, feed, random_tensor, random_tokens
from tests.backends.conformance import SETTINGS
from tests.backends.cpu.test_adapters import Choosing, random_adapter

AT_THE_START = cycle([False] * 6 + [True])


def guarded(shape, dtype=np.float64):
    """Zeros that end at a guard page, or now and then begin at one."""
    n_bytes = prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    inside = -(-n_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    raw = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (0, mmap.PAGESIZE + inside):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (0 if next(AT_THE_START) else inside - n_bytes)
    return raw[start : start + n_bytes].view(dtype).reshape(shape)


def guarded_copy(values):
    copy = guarded(values.shape, values.dtype)
    copy[...] = values
    return copy


def guard_everything():
    """Only for a child process. Gives the names of the kernels that are planned from now on."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("pronk.backends.cpu", "pronk.engine.sampling")):
            vars(module).update(dict.fromkeys(vars(module).keys() & {"reserve", "aligned_zeros"}, guarded))
    np.zeros, planned, make_plan = guarded, set(), Plan.__init__

    def note_kernels(plan, calls):
        planned.update(call.kernel.name for call in calls)
        make_plan(plan, calls)

    def call_on_copies(team, call):
        args = [guarded_copy(arg) if isinstance(arg, np.ndarray) else arg for arg in call.args]
        team.run(Plan([replace(call, args=args)]))
        for arg, copy in zip(call.args, args, strict=True):
            if isinstance(arg, np.ndarray) and arg.flags.writeable:
                arg[...] = copy

    def load_apart(weights, team, progress):
        weights.memory = [guarded(matrix.n_bytes, np.uint8) for matrix in weights.matrices.values()]
        for matrix, memory in zip(weights.matrices.values(), weights.memory, strict=True):
            matrix.pack_into(memory, team)

    Plan.__init__, Team.call, Weights.load = note_kernels, call_on_copies, load_apart
    return planned


def run_a_model(rng, form, kv_type, extra):
    n_kv_heads, unit = int(rng.integers(1, 3)), max(form.block, 2)
    design = Design(
        (form,),
        width=unit * int(rng.integers(1, 1 + 300 // unit)),
        inner=unit * int(rng.integers(1, 1 + 600 // unit)),
        vocab=int(rng.integers(2, 100)),
        n_layers=1,
        n_heads=n_kv_heads * int(rng.integers(1, 4)) if form.block == 1 else 8,
        n_kv_heads=n_kv_heads,
        head_size=2 * int(rng.integers(1, 20)) if form.block == 1 else 32,
        windows=(int(rng.integers(1, 280)) if extra == "window" else None,),
        biases=bool(rng.integers(2)),
        n_experts=3 * (extra == "experts"),
        context=288,
    )
    decoder = rewrite(design.build(), Mixture, lambda mixture: replace(mixture, averaged=True))
    most = int(rng.integers(1, 40))
    runner = CpuRunner(decoder, Settings(None, 2, kv_type, design.context, max_tokens=most, max_outputs=most))
    if extra == "adapter":
        updates = random_adapter(decoder, int(rng.integers(1, 20)), dora=True).updates
        for site, update in updates.items():
            updates[site] = LowRank(*map(guarded_copy, (update.down, update.up, update.stretch)), update.slot)
        runner = Choosing(runner, [Blend((Adapter(updates),), (1.0,))])
    (logits,) = feed(runner, [random_tokens(decoder, design.context)], [most, most, 1])
    assert np.isfinite(logits).all()


def run_the_sampler(rng):
    vocab = int(rng.integers(2, 3000))
    sampler, logits = Sampler(vocab, 1, 1), guarded_copy(rng.standard_normal(vocab, np.float32))
    for sampling in (Sampling(temperature=0), Sampling(), Sampling(top_k=vocab - 1), Sampling(top_p=0.999)):
        rules = Rules(sampling, vocab)
        assert 0 <= sampler.draw([(address_of(logits), rules.address, 2**24 - 1)])[0] < vocab
    assert sampler.score([(address_of(logits), vocab - 1, min(vocab, 20))])[0].logprob < 0


def run_random_shapes():
    planned, rng = guard_everything(), np.random.default_rng(0)
    kv_types, extras = cycle([None, *KvType]), cycle(["adapter", "experts", "window", "", ""])
    for form in [F16, F16, BF16, *KERNEL_FORMATS]:
        run_a_model(rng, form, next(kv_types), next(extras))
    for form in (F16, Q4_0, Q8_0, Q4_K, IQ4_XS):
        floats = random_tensor(rng, BF16, int(rng.integers(1, 9)), form.block * int(rng.integers(1, 6)))
        assert np.isfinite(convert(floats, form, importance=np.ones(floats.n_columns)).to_floats()).all()
        run_the_sampler(rng)
    weights, bias, x, out = (np.ones(shape, np.float32) for shape in ((7, 37), 7, (3, 37), (3, 7)))
    Team(1).call(Call(xlora._dense(37, True), [weights, bias, 7, x, 3, out], -(-7 // xlora._ROWS_AT_ONCE)))
    sources = "".join(path.read_text(encoding="utf-8") for path in Path(pronk.__file__).parent.rglob("*.py"))
    assert planned >= set(re.findall(r"^@kernel.*\ndef (\w+)", sources, re.MULTILINE)) - {"scale"}  # the example


def overrun():
    faulthandler.disable()
    ctypes.memset(guarded(100, np.uint8).ctypes.data - 1, 0, 102)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize(("work", "survives"), [(run_random_shapes, True), (overrun, False)])
def test_kernels_stay_inside_guard_pages(work, survives):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    assert (process.exitcode == 0) == survives


def test_a_batch_that_does_not_fit_is_refused_before_any_kernel():
    runner = CpuRunner(Design(context=64).build(), replace(SETTINGS, max_tokens=8, max_outputs=2))
    pages = [array("i", [0, 1])]
    for tokens in ([70], [-1], []):
        with pytest.raises(Error, match=r"outside the vocabulary of 70|no tokens"):
            runner.submit(Batch([Chunk(0, tokens, 0, pages, 0)]))
    for chunk in (
        Chunk(0, [1] * 9, 0, pages, 1),
        Chunk(0, [1] * 3, 0, pages, 3),
        Chunk(0, [1, 1], 63, pages, 1),
        Chunk(0, [1], 32, [array("i", [0])], 1),
    ):
        with pytest.raises(ValueError, match="do not"):
            runner.submit(Batch([chunk]))


def test_a_shape_that_would_overrun_scratch_is_refused():
    with pytest.raises(Error, match="bytes of scratch"):
        CpuRunner(Design(n_layers=1, n_heads=1, n_kv_heads=1, head_size=2048).build(), SETTINGS)
