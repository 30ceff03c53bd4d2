"""The KV cache's memory."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.memory import reserve
from pronk.backends.common.settings import Settings
from pronk.backends.cpu.kernels.pages import PageFormat
from pronk.backends.cpu.kernels.schedule import TABLES
from pronk.jit import address_of
from pronk.model.parts import Decoder, Heads
from pronk.model.runner import PAGE_SIZE, RunnerSpec

_CACHE_WAY_BYTES = 1 << 16


@dataclass(frozen=True)
class LayerCache:
    group: int
    heads: Heads
    form: PageFormat
    words: NDArray[np.int64]  # as `kernels.pages` describes
    pool: NDArray[np.uint8]  # what the words point into


def allocate_caches(decoder: Decoder, spec: RunnerSpec, settings: Settings) -> dict[int, LayerCache]:
    """A page's layers lie together, so the memory in use is just the pages that have been written."""
    caches, kv_type = {}, settings.kv_type_of(decoder)
    for number, group in enumerate(spec.cache_groups):
        layers = [decoder.layers[index] for index in group.layers]
        heads = [layer.attention.heads for layer in layers]
        forms = [PageFormat.choose(kv_type, each.size, may_substitute=not settings.kv_type) for each in heads]
        sizes = (
            each.n_kv_heads * form.head_bytes + 4 * PAGE_SIZE * layer.n_running_sums
            for layer, each, form in zip(layers, heads, forms, strict=True)
        )
        *offsets, page_bytes = accumulate(sizes, initial=0)
        # One head's successive pages must not all fall on the same sets of the processor's cache.
        stride = page_bytes + (_CACHE_WAY_BYTES // 4 if page_bytes % _CACHE_WAY_BYTES == 0 else 0)
        pool = reserve((group.n_pages, stride), np.uint8)
        for index, each, form, offset in zip(group.layers, heads, forms, offsets, strict=True):
            words = np.array([address_of(pool) + offset, stride, group.n_pages, TABLES + number], np.int64)
            caches[index] = LayerCache(number, each, form, words, pool)
    return caches
