"""LoRA adapters on the device. Each linear map has one buffer for all of them, so one program serves any blend.

The buffer is a directory with an entry for each adapter's number, then the float32 factors that the entries point to.
"""

from collections.abc import Collection
from weakref import WeakKeyDictionary

import numpy as np

from pronk.backends.common.gpu.buffers import Growing
from pronk.backends.common.gpu.device import Device
from pronk.backends.common.gpu.kernels import Memory, power_of_two
from pronk.errors import DeviceError
from pronk.model.adapters.lora import Adapter, LowRank
from pronk.model.parts import Linear, Site

ENTRY_WORDS = 8
RANK, SLOT, DOWN, UP, STRETCH = range(5)  # the rank is 0 if the adapter leaves the map alone; so is an absent stretch
_MAX_ADAPTERS = 256
_DIRECTORY_WORDS = _MAX_ADAPTERS * ENTRY_WORDS


class AdapterStore:
    def __init__(self, device: Device, linears: Collection[Linear]) -> None:
        self._device, self._shapes = device, {linear.site: linear.weight.shape for linear in linears}
        self._clear()

    def _clear(self) -> None:
        self.numbers: WeakKeyDictionary[Adapter, int] = WeakKeyDictionary()
        self.ranks: WeakKeyDictionary[Adapter, int] = WeakKeyDictionary()  # the greatest of each
        self._n_admitted = 0
        self._buffers: dict[Site, Growing] = {}
        self._ends = dict.fromkeys(self._shapes, _DIRECTORY_WORDS)

    def memory(self, site: Site) -> Memory:
        return self._buffer(site).memory

    def admit(self, adapters: Collection[Adapter]) -> None:
        """Upload those that are new. Others are dropped if any has died, or to make room."""
        if len(self.numbers) < self._n_admitted or not self._fit([a for a in adapters if a not in self.numbers]):
            self._clear()
            if not self._fit(adapters):
                raise DeviceError(f"{len(adapters)} adapters in one step are too much for {self._device.info.label}")
        for adapter in adapters:
            if adapter not in self.numbers:
                number, self._n_admitted = self._n_admitted, self._n_admitted + 1
                for site in adapter.updates.keys() & self._shapes.keys():
                    self._upload(site, number, adapter.updates[site])
                self.ranks[adapter] = max((len(update.down) for update in adapter.updates.values()), default=0)
                self.numbers[adapter] = number

    def _fit(self, adapters: Collection[Adapter]) -> bool:
        def n_words(site: Site) -> int:
            updates = [adapter.updates[site] for adapter in adapters if site in adapter.updates]
            return self._ends[site] + sum(each.down.size + each.up.size + each.up.shape[1] for each in updates)

        fullest = max(map(n_words, self._shapes))
        return self._n_admitted + len(adapters) <= _MAX_ADAPTERS and 4 * fullest <= self._device.max_buffer_bytes

    def _buffer(self, site: Site) -> Growing:
        if site not in self._buffers:
            self._buffers[site] = Growing(self._device, 4 * _DIRECTORY_WORDS, "i32")
        return self._buffers[site]

    def _upload(self, site: Site, number: int, update: LowRank) -> None:
        (n_out, n_in), rank = self._shapes[site][:: -1 if site[0] == "token_embd" else 1], len(update.down)
        if (update.down.shape, update.up.shape) != ((rank, n_in), (rank, n_out)):
            raise ValueError(f"an adapter's factors for {site} do not map {n_in} values to {n_out}")
        factors = [update.down, update.up] + ([] if update.stretch is None else [update.stretch])
        *starts, end = np.cumsum([self._ends[site], *(factor.size for factor in factors)]).tolist()
        buffer = self._buffer(site)
        buffer.grow(min(4 * power_of_two(end), self._device.max_buffer_bytes))
        self._device.write(buffer.memory, 4 * starts[0], np.concatenate(factors, axis=None, dtype=np.float32))
        self._device.write(buffer.memory, 4 * number * ENTRY_WORDS, np.array([rank, update.slot, *starts], np.int32))
        self._ends[site] = end
