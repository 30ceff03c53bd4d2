"""A read-only memory map whose tensors are checked against the file's size and keep no pages once read."""

import mmap
import sys
import weakref
from contextlib import suppress
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pronk.errors import ModelFileError
from pronk.quant.formats import WeightFormat
from pronk.quant.tensor import Tensor

_MADV_POPULATE_READ = 22  # Linux 5.14; Python has no name for it
_HUGE_PAGE = 2 << 20  # touching one byte may map this much


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise self.error(error.strerror or str(error)) from None
        except ValueError:
            raise self.error("the file is empty") from None
        self.size = len(self.data)

    def error(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.path}: {cause}")

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise self.error(f"truncated or damaged: {what} ends at byte {end:,}, but the file has {self.size:,}")

    def tensor(self, name: str, weight_format: WeightFormat, shape: tuple[int, ...], offset: int) -> Tensor:
        if 0 in shape:  # it would fit in any file, however large its other axes
            raise self.error(f"tensor {name!r} is empty: its shape is {list(shape)}")
        if shape[-1] % weight_format.block:
            raise self.error(f"rows of {shape[-1]} in tensor {name!r} are not whole {weight_format} blocks")
        row_bytes = weight_format.row_bytes(shape[-1])
        self.require(offset + prod(shape[:-1]) * row_bytes, f"tensor {name!r}")

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            return self.view(offset + start * row_bytes, (stop - start) * row_bytes).reshape(stop - start, row_bytes)

        return Tensor(name, weight_format, shape, read)

    def view(self, offset: int, n_bytes: int) -> NDArray[np.uint8]:
        """These bytes, in place. Their pages leave the process when the last array made from them is dropped."""
        if self.data.size() < self.size:  # touching the lost pages would be a bus error
            raise self.error("the file was cut short while in use")
        view = np.frombuffer(self.data, np.uint8, n_bytes, offset)
        if sys.platform == "linux":  # one call in place of thousands of faults
            self._advise(_MADV_POPULATE_READ, offset, n_bytes, mmap.PAGESIZE)
        weakref.finalize(view, self.release, offset, n_bytes).atexit = False
        return view

    def release(self, offset: int, n_bytes: int) -> None:
        """Harmless to other views: a dropped page is mapped again when it is next touched."""
        if sys.platform != "win32":  # Windows trims mapped pages by itself
            self._advise(mmap.MADV_DONTNEED, offset, n_bytes, _HUGE_PAGE)

    def _advise(self, advice: int, offset: int, n_bytes: int, unit: int) -> None:
        start, stop = offset // unit * unit, -(-(offset + n_bytes) // unit) * unit
        with suppress(OSError, ValueError):  # it is only advice
            self.data.madvise(advice, start, stop - start)
