"""Device memory for the values of a step, and memory that grows."""

from collections import defaultdict
from dataclasses import dataclass

from pronk.backends.common.gpu.device import Device
from pronk.backends.common.gpu.kernels import ELEMENT_BYTES, Element, Memory, Rows


@dataclass(frozen=True)
class Value:
    memory: Memory
    rows: Rows
    width: int


class Pool:
    """Scratch buffers, which all layers and programs share. One holds a single width, so its padding stays zero."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[tuple[int, int, Element], list[Memory]] = defaultdict(list)
        self._taken: set[int] = set()

    def take(self, n_elements: int, element: Element = "f32", width: int = 0) -> Memory:
        alike = self._buffers[n_elements, width, element]
        memory = next((each for each in alike if id(each) not in self._taken), None)
        if memory is None:
            alike.append(memory := self._device.allocate(n_elements * ELEMENT_BYTES[element], element))
        self._taken.add(id(memory))
        return memory

    def recycle(self, keep: Memory = None) -> None:
        self._taken = {id(keep)}


class Growing:
    """A buffer that is replaced by a larger copy on demand. Programs made before that must be dropped."""

    def __init__(self, device: Device, n_bytes: int, element: Element) -> None:
        self._device, self.n_bytes = device, n_bytes
        self._element: Element = element
        self.memory = device.allocate(n_bytes, element)

    def grow(self, n_bytes: int) -> None:
        if n_bytes > self.n_bytes:
            larger = self._device.allocate(n_bytes, self._element)
            self._device.copy(self.memory, larger)
            self.memory, self.n_bytes = larger, n_bytes
