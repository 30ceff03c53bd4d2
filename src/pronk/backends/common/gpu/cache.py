"""The KV cache. A GPU commits memory at once, so it starts small and grows as the engine uses more pages."""

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.gpu.buffers import Growing
from pronk.backends.common.gpu.device import Device
from pronk.backends.common.gpu.kernels import Element, Memory, cached_size, power_of_two
from pronk.backends.common.settings import KvType
from pronk.model.parts import Decoder, Layer
from pronk.model.runner import PAGE_SIZE, RunnerSpec

_FIRST_PAGES = 128
_ELEMENTS: dict[KvType, Element] = {KvType.F32: "f32", KvType.F16: "f16", KvType.Q8: "i8"}


def page_parts(layer: Layer, kv_type: KvType) -> dict[str, tuple[int, Element]]:
    """The buffers of a layer's cache, with the bytes that each has for a page."""
    heads = layer.attention.heads
    entries = PAGE_SIZE * heads.n_kv_heads
    each = entries * cached_size(heads.size) * kv_type.value_bytes, _ELEMENTS[kv_type]
    parts = {"keys": each, "values": each}
    if kv_type is KvType.Q8:
        parts["scales"] = entries * 2 * 4, "f32"
    if layer.n_running_sums:
        parts["sums"] = PAGE_SIZE * layer.n_running_sums * 4, "f32"
    return parts


class PageMap:
    """Gives one cache group's pages their places in memory, in the order of their first use."""

    def __init__(self, n_pages: int) -> None:
        self._places = np.full(n_pages, -1, np.int32)

    def places(self, pages: NDArray[np.int32]) -> NDArray[np.int32]:
        if pages.view(np.uint32).max() >= len(self._places):
            raise ValueError(f"pages {pages.min()} to {pages.max()} reach outside the cache")
        if (places := self._places[pages]).min() < 0:
            new = np.unique(pages[places < 0])
            self._places[new] = self._places.max() + 1 + np.arange(len(new))
            places = self._places[pages]
        return places


class Cache:
    def __init__(self, device: Device, decoder: Decoder, spec: RunnerSpec, kv_type: KvType) -> None:
        self.kv_type, self._most_pages = kv_type, spec.cache_groups[0].n_pages
        self.n_pages = min(_FIRST_PAGES, self._most_pages)
        self.group_of = {layer: n for n, group in enumerate(spec.cache_groups) for layer in group.layers}
        self._layers = {
            layer: {
                name: (page_bytes, Growing(device, self.n_pages * page_bytes, element))
                for name, (page_bytes, element) in page_parts(decoder.layers[layer], kv_type).items()
            }
            for layer in self.group_of
        }

    def buffers(self, layer: int) -> dict[str, Memory]:
        return {name: buffer.memory for name, (_, buffer) in self._layers[layer].items()}

    def grow(self, n_pages: int) -> None:
        n_pages = min(power_of_two(n_pages), self._most_pages)
        for parts in self._layers.values():
            for page_bytes, buffer in parts.values():
                buffer.grow(n_pages * page_bytes)
        self.n_pages = n_pages
