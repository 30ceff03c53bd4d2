"""The KV cache's memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.memory import reserve
from pronk.backends.common.settings import KvType, position_bytes
from pronk.backends.cpu.kernels.schedule import TABLES
from pronk.jit import address_of
from pronk.model.parts import Decoder, Heads
from pronk.model.runner import PAGE_SIZE, RunnerSpec

_CACHE_WAY_BYTES = 1 << 16


@dataclass(frozen=True)
class LayerCache:
    group: int
    heads: Heads
    kv_type: KvType
    words: NDArray[np.int64]  # as `kernels.pages` describes
    pool: NDArray[np.uint8]  # what the words point into


def allocate_caches(decoder: Decoder, spec: RunnerSpec, kv_type: KvType) -> dict[int, LayerCache]:
    """A page's layers lie together, so the memory in use is just the pages that have been written."""
    caches = {}
    for number, group in enumerate(spec.cache_groups):
        # One head's successive pages must not all fall on the same sets of the processor's cache.
        stride = group.page_bytes + (_CACHE_WAY_BYTES // 4 if group.page_bytes % _CACHE_WAY_BYTES == 0 else 0)
        pool, offset = reserve((group.n_pages, stride), np.uint8), 0
        for layer in group.layers:
            words = np.array([address_of(pool) + offset, stride, group.n_pages, TABLES + number], np.int64)
            caches[layer] = LayerCache(number, decoder.layers[layer].attention.heads, kv_type, words, pool)
            offset += PAGE_SIZE * position_bytes(decoder.layers[layer], kv_type)
    return caches
