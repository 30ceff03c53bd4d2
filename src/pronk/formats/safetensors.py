"""Safetensors: one file, or shards listed in an index."""

from math import prod
from pathlib import Path
from typing import Any

from pronk.errors import ModelFileError, UnsupportedError
from pronk.formats.json_file import MAX_JSON_BYTES, parse_object, read_object
from pronk.formats.mapping import MappedFile
from pronk.quant.formats import BF16, F16, F32
from pronk.quant.tensor import Tensor

_FORMATS = {"F32": F32, "F16": F16, "BF16": BF16}


def read_safetensors(path: str | Path) -> dict[str, Tensor]:
    """The tensors of a file or, given a `*.index.json`, of all the shards that it lists."""
    path = Path(path)
    if path.suffix != ".json":
        return _read_file(MappedFile(path))
    places = shard_map(path)
    shards = {name: _read_file(MappedFile(path.with_name(name))) for name in sorted(set(places.values()))}
    for name, shard in places.items():
        if name not in shards[shard]:
            raise ModelFileError(f"{path.with_name(shard)}: lacks tensor {name!r}, which the index puts there")
    return {name: shards[shard][name] for name, shard in places.items()}


def shard_map(index: Path) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or not all(_is_file_name(name) for name in places.values()):
        raise ModelFileError(f"{index}: weight_map must map tensors to files in the same folder")
    return places


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and name not in ("", "..") and Path(name).name == name


def _read_file(file: MappedFile) -> dict[str, Tensor]:
    length = int.from_bytes(file.data[:8], "little")
    if length > MAX_JSON_BYTES:
        raise file.error("not a safetensors file")
    start = 8 + length
    file.require(start, "the header")
    header = parse_object(file.data[8:start], file.path)
    return {name: _tensor(file, name, entry, start) for name, entry in header.items() if name != "__metadata__"}


def _tensor(file: MappedFile, name: str, entry: Any, start: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if all(
            type(n) is int and 0 <= n < 1 << 63 for n in (*shape, begin, end)
        ):
            if dtype not in _FORMATS:
                raise UnsupportedError(f"{file.path}: tensor {name!r} is {dtype!r}; only F32, F16 and BF16 are read")
            if len(shape) > 8 or end - begin != prod(shape) * _FORMATS[dtype].block_bytes:
                raise file.error(f"tensor {name!r} has {end - begin:,} bytes, which disagrees with its shape")
            return file.tensor(name, _FORMATS[dtype], tuple(shape) or (1,), start + begin)
    raise file.error(f"the header's entry for {name!r} is damaged")
