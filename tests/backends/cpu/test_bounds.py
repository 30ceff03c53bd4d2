"""No kernel reads or writes outside its buffers: each ends at a page that cannot be touched."""

import ctypes
import faulthandler
import mmap
import multiprocessing
import sys
from array import array
from dataclasses import replace
from math import prod

import numpy as np
import pytest

from pronk import Error
from pronk.backends.common.settings import KvType, Settings
from pronk.backends.cpu.runner import CpuRunner
from pronk.model.runner import Batch, Chunk
from tests.backends.builders import KERNEL_FORMATS, Design, feed, random_tokens
from tests.backends.conformance import SETTINGS


def guarded(shape, dtype=np.float64):
    n_bytes = prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    inside = -(-n_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    raw = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (0, mmap.PAGESIZE + inside):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
    end = mmap.PAGESIZE + inside
    return raw[end - n_bytes : end].view(dtype).reshape(shape)


def guarded_copy(values):
    copy = guarded(values.shape, values.dtype)
    copy[...] = values
    return copy


def run_random_shapes():
    for name, module in list(sys.modules.items()):
        if name.startswith("pronk.backends.cpu"):
            vars(module).update(dict.fromkeys(vars(module).keys() & {"reserve", "aligned_zeros"}, guarded))
    np.zeros, np.ascontiguousarray = guarded, lambda values, dtype=None: guarded_copy(np.asarray(values, dtype))
    rng = np.random.default_rng(0)
    for form in KERNEL_FORMATS:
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
            biases=bool(rng.integers(2)),
            n_experts=int(rng.choice([0, 0, 3])),
            context=288,
        )
        decoder, most = design.build(), int(rng.integers(1, 40))
        settings = Settings(None, 1, rng.choice(list(KvType)), design.context, max_tokens=most, max_outputs=most)
        (logits,) = feed(CpuRunner(decoder, settings), [random_tokens(decoder, design.context)], [most, most, 1])
        assert np.isfinite(logits).all()


def overrun():
    faulthandler.disable()
    ctypes.memset(guarded(100, np.uint8).ctypes.data, 0, 101)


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
