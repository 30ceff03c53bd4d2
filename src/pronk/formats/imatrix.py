"""Importance matrices: llama.cpp's, in its GGUF form or its older one, and mistral.rs's .cimatrix."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pronk.formats.gguf import MAGIC, read_gguf
from pronk.formats.mapping import MappedFile
from pronk.formats.paths import local_path

_SUMS = ".in_sum2"
_MAX_ENTRIES = 1 << 20
_MAX_NAME_BYTES = 1024


def read_imatrix(path: str | Path) -> dict[str, NDArray[np.float32]]:
    """For each name, the squares of each input column summed over some text; a stack's experts come end to end.

    Only the ratios within one matrix matter, so the counts that would turn the sums into means are not read.
    """
    file = MappedFile(local_path(path))
    if file.data[: len(MAGIC)] == MAGIC:
        tensors = read_gguf(file.path).tensors
        entries = {name.removesuffix(_SUMS): tensors[name].to_floats().ravel() for name in tensors if _SUMS in name}
    else:
        # The first name's length follows a 32-bit count. A 64-bit count has zeros there.
        entries = _read_entries(file, is_cimatrix=not any(file.data[4:8]))
    if not entries:
        raise file.error("not an importance matrix, or an empty one")
    return entries


def _read_entries(file: MappedFile, is_cimatrix: bool) -> dict[str, NDArray[np.float32]]:
    at = 0

    def take(n_bytes: int) -> bytes:
        nonlocal at
        at += n_bytes
        file.require(at, "the importance matrix")
        return file.data[at - n_bytes : at]

    def count(limit: int = 1 << 32) -> int:
        if not 0 < (value := int.from_bytes(take(8 if is_cimatrix else 4), "little")) <= limit:
            raise file.error("not an importance matrix: expected .imatrix, its GGUF form, or a .cimatrix with names")
        return value

    entries = {}
    for _ in range(count(_MAX_ENTRIES)):
        name = take(count(_MAX_NAME_BYTES)).decode("utf-8", "replace")
        if not is_cimatrix:
            take(4)  # the number of calls
        entries[name] = np.frombuffer(take(4 * count()), "<f4")
    return entries
