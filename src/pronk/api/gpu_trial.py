"""Try a WebGPU adapter on a small model before trusting it. The verdict lasts until the driver or pronk changes."""

from array import array
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from threading import Timer

import numpy as np

from pronk.backends import webgpu
from pronk.backends.common.gpu.runner import GpuRunner
from pronk.backends.common.settings import KvType, Settings
from pronk.backends.reference.forward import forward
from pronk.backends.webgpu.device import WebGpuDevice
from pronk.backends.webgpu.devices import find_adapter
from pronk.errors import DeviceError, DeviceMemoryError
from pronk.jit.cache import read_object, write_object
from pronk.jit.compiler import source_digest
from pronk.model.parts import Activation, Attention, Decoder, FeedForward, Heads, Layer, Linear, Norm, Rope
from pronk.model.runner import Batch, Chunk, Cut
from pronk.quant.encode import convert
from pronk.quant.formats import BF16, F16, Q4_K, Q6_K, Q8_0, WeightFormat
from pronk.quant.tensor import Tensor

_WIDTH, _VOCAB, _PROMPT = 256, 4700, 130  # enough for attention to be split, and logits shortlisted
_TOLERANCE = 0.05  # inputs may be rounded to bytes
_PATIENCE_SECONDS = 120


def fault_of(index: int) -> str:
    """Why it should not be used, or nothing. Software is never used unasked, and is too slow to try."""
    if (adapter := find_adapter(index)).info.is_software:
        return ""
    sources = [source_digest(file) for file in (Path(__file__), *sorted(Path(webgpu.__file__).parent.rglob("*.py")))]
    key = repr((adapter.identity, adapter.traits, version("wgpu"), sources))
    if (verdict := read_object(key)) is not None:
        return verdict.decode()
    try:
        fault = "" if _agrees(WebGpuDevice(adapter)) else f"{adapter.info.label} computed a trial model wrongly"
    except DeviceMemoryError:
        return f"{adapter.info.label} has no free memory"  # which may pass
    except DeviceError as error:
        fault = f"{adapter.info.label} could not run a trial model ({error.__cause__ or error})"
    write_object(key, fault.encode())
    return fault


def _agrees(device: WebGpuDevice) -> bool:
    (watchdog := Timer(_PATIENCE_SECONDS, device.process.stop)).start()
    try:
        return all(error < _TOLERANCE for error in _errors(device))
    except IndexError:  # a shortlist of rubbish
        return False
    finally:
        watchdog.cancel()


def _errors(device: WebGpuDevice) -> Iterator[float]:
    """Relative to NumPy: for a prompt, a few tokens and one, each of which has its own kernels."""
    decoder, tokens = _decoder(), list(range(_PROMPT + 3))
    want = forward(decoder, tokens).logits
    runner, pages = GpuRunner(device, decoder, Settings(kv_type=KvType.F16, cache_tokens=256)), [array("i", range(8))]
    for start, stop in ((0, _PROMPT), (_PROMPT, _PROMPT + 2), (_PROMPT + 2, _PROMPT + 3)):
        batch = Batch([Chunk(0, tokens[start:stop], start, pages, 1)])
        (got,) = runner.submit(batch).result()
        yield float(np.linalg.norm(got - want[stop - 1]) / np.linalg.norm(want[stop - 1]))
    batch.cuts = [Cut(0, 0, 1, 0)]
    yield float(runner.submit(batch).result().argmax() != got.argmax())


def _decoder() -> Decoder:
    rng = np.random.default_rng(0)

    def linear(role: str, n_rows: int, form: WeightFormat) -> Linear:
        values = rng.standard_normal((n_rows, _WIDTH), np.float32) * _WIDTH**-0.5
        return Linear(role, 0, role, convert(Tensor.from_floats(role, values), form))

    norm = Norm(Tensor.from_floats("gain", rng.normal(1, 0.2, _WIDTH)), 1e-5)
    attention = Attention(
        Heads(4, 2, 64, 0.25),
        linear("attn_q", _WIDTH, Q4_K),
        linear("attn_k", _WIDTH // 2, Q4_K),
        linear("attn_v", _WIDTH // 2, Q6_K),
        linear("attn_output", _WIDTH, F16),
        Rope(tuple(0.8 ** np.arange(32))),
    )
    gate, up, down = (linear(role, _WIDTH, Q8_0) for role in ("ffn_gate", "ffn_up", "ffn_down"))
    layer = Layer(norm, attention, norm, FeedForward(Activation.SILU, gate, up, down))
    return Decoder(linear("token_embd", _VOCAB, Q8_0), (layer,), norm, linear("output", _VOCAB, BF16), 256)
