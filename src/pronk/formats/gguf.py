"""GGUF v2 and v3, whole or split. The `gguf` package reads these too, but takes seconds over a vocabulary."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pronk.errors import ModelFileError, UnsupportedError
from pronk.formats.mapping import MappedFile
from pronk.quant.formats import BY_GGUF_ID
from pronk.quant.tensor import Tensor

MAGIC = b"GGUF"
SPLIT_NAME = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MAX_RANK = 4
_BATCH = 4096  # strings
_DEFAULT_ALIGNMENT = 32


@dataclass(frozen=True)
class Gguf:
    metadata: dict[str, Any]  # str, int, float, bool, list[str] or a NumPy array
    tensors: dict[str, Tensor]  # shapes are in NumPy's order, the reverse of the file's


def read_gguf(path: str | Path) -> Gguf:
    """Read a file or, given any one part of a split model, all of its parts."""
    path = Path(path)
    given = _Parser(path).parse()
    n_parts = given.metadata.get("split.count")
    if not isinstance(n_parts, int) or n_parts <= 1:
        return given
    match = SPLIT_NAME.fullmatch(path.name)
    if not match or int(match[3]) != n_parts:
        raise ModelFileError(f"{path}: one of {n_parts} parts, which must be named NAME-00001-of-{n_parts:05}.gguf...")
    paths = (path.with_name(f"{match[1]}-{n:05}-of-{match[3]}.gguf") for n in range(1, n_parts + 1))
    parts = [given if each == path else _Parser(each).parse() for each in paths]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if str(len(tensors)) != str(expected := parts[0].metadata.get("split.tensors.count", len(tensors))):
        raise ModelFileError(f"{path}: the parts hold {len(tensors)} tensors, but should hold {expected}")
    return Gguf(parts[0].metadata, tensors)


class _Parser:
    def __init__(self, path: Path) -> None:
        self.file = MappedFile(path)
        self.at = 0

    def parse(self) -> Gguf:
        if self.file.data[: len(MAGIC)] != MAGIC:
            raise self.file.error("not a GGUF file")
        _, version, n_tensors, n_keys = self._unpack("4sIQQ")
        if version not in (2, 3):
            kind = "big-endian GGUF" if version and not version & 0xFFFF else f"GGUF version {version}"
            raise UnsupportedError(f"{self.file.path}: {kind} is not supported, only little-endian versions 2 and 3")
        self.file.require(13 * n_keys + 24 * n_tensors, "the header")  # the least that each entry takes
        metadata = {}
        for _ in range(n_keys):
            key = self._string()
            if key in metadata:
                raise self.file.error(f"the key {key!r} comes twice")
            metadata[key] = self._value(key)
        tensors = self._tensors(n_tensors, metadata.get("general.alignment", _DEFAULT_ALIGNMENT))
        self.file.release(0, self.at)
        return Gguf(metadata, tensors)

    def _tensors(self, count: int, alignment: object) -> dict[str, Tensor]:
        if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
            raise self.file.error("general.alignment is not a power of two")
        entries = {}
        for _ in range(count):
            name = self._string()
            (rank,) = self._unpack("I")
            if name in entries or rank > _MAX_RANK:
                raise self.file.error(f"tensor {name!r} is repeated, or has more than {_MAX_RANK} axes")
            *sizes, type_id, offset = self._unpack(f"{rank}QIQ")
            if type_id not in BY_GGUF_ID:
                raise UnsupportedError(f"{self.file.path}: tensor {name!r} has the unsupported GGUF type {type_id}")
            if offset % alignment:
                raise self.file.error(f"tensor {name!r} is not aligned to {alignment} bytes")
            entries[name] = BY_GGUF_ID[type_id], tuple(reversed(sizes)) or (1,), offset
        start = self.at + -self.at % alignment
        return {name: self.file.tensor(name, kind, shape, start + at) for name, (kind, shape, at) in entries.items()}

    def _value(self, key: str) -> object:
        (kind,) = self._unpack("I")
        if kind == _STRING:
            return self._string()
        if kind in _SCALARS:
            return self._unpack(_SCALARS[kind])[0]
        if kind == _ARRAY:
            kind, count = self._unpack("IQ")
            if kind == _STRING:
                return self._strings(count)
            if kind in _SCALARS:
                dtype = np.dtype("<" + _SCALARS[kind])
                return np.frombuffer(self._take(count * dtype.itemsize), dtype)
        raise self.file.error(f"the key {key!r} has an unknown or nested type")

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode("utf-8", "replace")

    def _strings(self, count: int) -> list[str]:
        self.file.require(self.at + 8 * count, "the header")
        strings: list[str] = []
        while n := min(count - len(strings), _BATCH):
            strings += self._ordinary_strings(n) or [self._string() for _ in range(n)]
        return strings

    def _ordinary_strings(self, most: int) -> list[str]:
        """The next few thousand at once, since a loop over a vocabulary would be most of the cost of opening a model.

        A text is guessed to start wherever a length's high zeros end. If the lengths disagree, or a text holds a zero,
        nothing is read.
        """
        buffer = bytearray(self.file.data[self.at : self.at + 24 * most])
        data = np.frombuffer(buffer, np.uint8)
        is_zero = data == 0
        starts = 8 + np.flatnonzero(is_zero[6:-2] & is_zero[7:-1] & ~is_zero[8:])[: most + 1]
        starts, ends = starts[:-1], starts[1:] - 8
        if not len(starts) or starts[0] != 8:
            return []
        lengths = np.ndarray(len(buffer) - 7, "<i8", buffer, strides=(1,))  # one at every byte
        if not np.array_equal(lengths[starts - 8], ends - starts):
            return []
        lengths[starts - 8] = 0
        keep = data[: ends[-1]] != 0
        if np.count_nonzero(keep) != (ends - starts).sum():
            return []
        keep[starts[1:] - 1] = True  # one zero between texts
        self.at += len(keep)
        return bytes(data[: len(keep)][keep]).decode("utf-8", "replace").split("\0")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self._take(struct.calcsize("<" + layout)))

    def _take(self, n_bytes: int) -> bytes:
        self.at += n_bytes
        self.file.require(self.at, "the header")
        return self.file.data[self.at - n_bytes : self.at]
