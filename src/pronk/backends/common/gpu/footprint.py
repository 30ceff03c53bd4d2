"""How much of a GPU's memory a range of layers takes, known before anything is loaded."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from pronk.backends.common.gpu.cache import page_parts
from pronk.backends.common.gpu.device import TO_USE_LESS, Device
from pronk.backends.common.gpu.kernels import Memory, stride, summary_floats
from pronk.backends.common.gpu.step import MAX_SUMMARIES
from pronk.backends.common.memory import available_memory
from pronk.backends.common.settings import Settings
from pronk.errors import DeviceMemoryError
from pronk.model.parts import Decoder, Layer, Linear, Mixture, find
from pronk.model.runner import PAGE_SIZE, RunnerSpec

_HEADROOM = 0.9  # of the free memory; the driver needs the rest for code, and a growing cache for its copies
_PROBE_BYTES = 128 << 20


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    scratch_bytes: int  # an upper estimate
    page_bytes: int  # of the cache, for each PAGE_SIZE positions

    def total_bytes(self, cache_tokens: int) -> int:
        return self.weight_bytes + self.scratch_bytes + -(-cache_tokens // PAGE_SIZE) * self.page_bytes


def linears_of(decoder: Decoder, layers: range) -> list[Linear]:
    ends = [decoder.embedding] * (layers.start == 0) + [decoder.head] * (layers.stop == len(decoder.layers))
    return [*ends, *find(decoder.layers[layers.start : layers.stop], Linear)]


def footprint(decoder: Decoder, settings: Settings) -> Footprint:
    span, kv_type = settings.layers_of(decoder), settings.kv_type_of(decoder)
    layers = decoder.layers[span.start : span.stop]
    scratch = max(_scratch_floats(layer, decoder.width, settings) for layer in layers)
    logits = settings.max_outputs * stride(decoder.vocab_size) * (1 + bool(decoder.logit_softcap))
    return Footprint(
        sum(tensor.n_bytes for tensor in {linear.weight for linear in linears_of(decoder, span)}),
        4 * (scratch + logits * (span.stop == len(decoder.layers))),
        sum(n_bytes for layer in layers for n_bytes, _ in page_parts(layer, kv_type).values()),
    )


def _scratch_floats(layer: Layer, width: int, settings: Settings) -> int:
    heads, block = layer.attention.heads, layer.feed_forward
    copies, dense = (block.top_k, block.experts[0]) if isinstance(block, Mixture) else (1, block)
    per_row = 10 * width + 6 * heads.n_heads * heads.size + copies * (4 * dense.up.weight.n_rows + width)
    summaries = MAX_SUMMARIES * heads.n_heads * summary_floats(heads.size)
    return (settings.max_tokens + settings.max_outputs) * per_row + summaries


def room_on(device: Device, wanted_bytes: int) -> int:
    """The memory that is free. Where the driver does not say, as much of `wanted_bytes` as can be allocated."""
    if (free := device.free_bytes()) is not None:
        return free
    most = min(wanted_bytes, available_memory()) if device.info.shares_memory else wanted_bytes
    if device.info.is_software:
        return most
    piece, held = min(_PROBE_BYTES, device.max_buffer_bytes), list[Memory]()
    with suppress(DeviceMemoryError):
        while len(held) * piece < most:
            held.append(device.allocate(piece, "f32"))  # nothing is written, so this is quick
    return min(most, len(held) * piece)


def fitted_spec(device: Device, decoder: Decoder, settings: Settings) -> RunnerSpec:
    """The cache, and the logits of one step, shrink to what the device can hold."""
    most_outputs = max(1, device.max_buffer_bytes // (4 * stride(decoder.vocab_size)))
    settings = replace(settings, max_outputs=min(settings.max_outputs, most_outputs))
    needs, label, kv_type = footprint(decoder, settings), device.info.label, settings.kv_type_of(decoder)
    widest = max(page_parts(decoder.layers[index], kv_type)["keys"][0] for index in settings.layers_of(decoder))
    n_pages = min(settings.spec_of(decoder).cache_groups[0].n_pages, device.max_buffer_bytes // widest)
    usable = int(_HEADROOM * room_on(device, int(needs.total_bytes(n_pages * PAGE_SIZE) / _HEADROOM) + 2))
    if (least := needs.total_bytes(settings.n_passes * PAGE_SIZE)) > usable:
        amounts = f"the model needs {least / 1e9:.2f} GB, but {label} has {usable / 1e9:.2f}"
        raise DeviceMemoryError(f"{amounts}: {TO_USE_LESS}")
    n_pages = min(n_pages, (usable - needs.total_bytes(0)) // needs.page_bytes)
    n_tokens = max(n_pages // settings.n_passes, 1) * PAGE_SIZE
    if n_tokens < (settings.cache_tokens or 0):
        message = f"{label} holds a KV cache of {n_tokens:,} tokens, not {settings.cache_tokens:,}."
        logging.getLogger("pronk").warning(message)
    return replace(settings, cache_tokens=n_tokens).spec_of(decoder, adapts=True)
