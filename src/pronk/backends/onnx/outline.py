"""Read a graph without its weights. `onnx.load` would hold them twice over; this notes where each lies instead."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader, FileIO
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from pronk.backends.onnx.schema import proto
from pronk.errors import ModelFileError

GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD = 7, 5, 9  # in onnx.proto
_SMALL_BYTES = 1024  # shapes and scalars stay in the graph, whose shape inference needs them
_MOST_INPUT_VALUES = 1 << 28  # over the axes whose size is fixed
_TYPES: dict[int, Any] = {
    **{proto.TensorProto.FLOAT: np.float32, proto.TensorProto.FLOAT16: np.float16},
    **{proto.TensorProto.UINT8: np.uint8, proto.TensorProto.INT8: np.int8},
}
_INPUT_TYPES = _TYPES | {
    proto.TensorProto.INT32: np.int32,
    proto.TensorProto.INT64: np.int64,
    proto.TensorProto.BOOL: np.bool_,
}


@dataclass(frozen=True)
class Weight:
    """An initializer where it lies on disk."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def n_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def as_input(self, name: str) -> proto.ValueInfoProto:
        """A size of 0 is left free."""
        element = next(element for element, dtype in _TYPES.items() if dtype == self.dtype)
        shape = {"dim": [{"dim_value": size} if size else {} for size in self.shape]}
        return proto.ValueInfoProto(name=name, type={"tensor_type": {"elem_type": element, "shape": shape}})

    def read_into(self, out: NDArray[Any], axis: int = 0, start: int = 0) -> None:
        """Fill `out`, which has this shape but for `axis`, with the part that begins at `start` along that axis."""
        item_bytes = prod(self.shape[axis + 1 :]) * self.dtype.itemsize
        try:
            with BufferedReader(FileIO(self.path), 1024) as file:
                for index, run in enumerate(out.reshape(prod(self.shape[:axis]), -1)):
                    file.seek(self.offset + (index * self.shape[axis] + start) * item_bytes)
                    if file.readinto(run.data) != run.nbytes:
                        raise ModelFileError(f"{self.path}: the file was cut short while in use")
        except OSError as error:
            raise ModelFileError(f"{self.path}: {error.strerror}") from None


@dataclass(frozen=True)
class Outline:
    path: Path
    model: proto.ModelProto  # lacks the initializers in `weights`
    weights: dict[str, Weight]

    @property
    def n_bytes(self) -> int:
        return sum(weight.n_bytes for weight in self.weights.values())

    @property
    def data_files(self) -> set[Path]:
        return {weight.path for weight in self.weights.values()}

    @property
    def inputs(self) -> dict[str, proto.ValueInfoProto]:
        """Old exporters list the initializers among the inputs."""
        constants = {tensor.name for tensor in self.model.graph.initializer} | self.weights.keys()
        return {value.name: value for value in self.model.graph.input if value.name not in constants}

    @property
    def outputs(self) -> dict[str, proto.ValueInfoProto]:
        return {value.name: value for value in self.model.graph.output}

    def expect(self, inputs: list[str], outputs: list[str]) -> None:
        """It must take just these inputs, and give at least these outputs."""
        faults = [f"unknown input {name!r}" for name in self.inputs if name not in inputs]
        faults += [f"no input {name!r}" for name in inputs if name not in self.inputs]
        faults += [f"no output {name!r}" for name in outputs if name not in self.outputs]
        if faults:
            raise ModelFileError(f"{self.path}: {faults[0]}; expected {_brief(inputs)} -> {_brief(outputs)}")
        for name in inputs:
            if self.inputs[name].type.tensor_type.elem_type not in _INPUT_TYPES:
                raise ModelFileError(f"{self.path}: input {name!r} should be an integer, float32 or float16 tensor")
            if prod(size or 1 for size in shape_of(self.inputs[name])) > _MOST_INPUT_VALUES:
                raise ModelFileError(f"{self.path}: input {name!r} declares more than {_MOST_INPUT_VALUES:,} values")


def attribute_of(node: proto.NodeProto, name: str) -> int:
    """An integer attribute, or 0."""
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)


def dtype_of(value: proto.ValueInfoProto) -> np.dtype[Any]:
    """Of an input that `Outline.expect` has passed."""
    return np.dtype(_INPUT_TYPES[value.type.tensor_type.elem_type])


def shape_of(value: proto.ValueInfoProto) -> list[int]:
    """With 0 for a symbolic size."""
    return [max(0, dim.dim_value) for dim in value.type.tensor_type.shape.dim]


def read_outline(path: Path) -> Outline:
    model, weights = proto.ModelProto(), {}
    try:
        with path.open("rb") as file:
            for graph_end in _merge_except(file, path.stat().st_size, model, GRAPH_FIELD):
                for tensor_end in _merge_except(file, graph_end, model.graph, INITIALIZER_FIELD):
                    tensor = proto.TensorProto()
                    spans = [(file.tell(), end) for end in _merge_except(file, tensor_end, tensor, RAW_DATA_FIELD)]
                    if weight := _locate(path, tensor, spans):
                        weights[tensor.name] = weight
                        continue
                    for start, end in spans:
                        file.seek(start)
                        tensor.raw_data = file.read(end - start)
                    model.graph.initializer.append(tensor)
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from None
    except (DecodeError, ValueError):
        model.Clear()
    if not model.graph.output or not model.opset_import:
        raise ModelFileError(f"{path}: cut short, or not an ONNX graph")
    return Outline(path, model, weights)


def _merge_except(file: BinaryIO, end: int, message: Any, skipped: int) -> Iterator[int]:
    """Parse up to `end` into `message`. For each field numbered `skipped`, stop at its content and yield its end."""
    while (start := file.tell()) < end:
        number, wire_type = divmod(_varint(file), 8)
        value = _varint(file) if wire_type in (0, 2) else 0
        stop = file.tell() + {0: 0, 1: 8, 2: value, 5: 4}.get(wire_type, end)
        if stop > end:
            raise DecodeError
        if number == skipped:
            yield stop
        else:
            file.seek(start)
            message.MergeFromString(file.read(stop - start))
        file.seek(stop)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise DecodeError


def _locate(path: Path, tensor: proto.TensorProto, spans: list[tuple[int, int]]) -> Weight | None:
    """None for a tensor that stays in the graph. External data must be there either way."""
    dtype = np.dtype(_TYPES.get(tensor.data_type, np.void))
    if min(tensor.dims, default=0) < 0:
        raise DecodeError
    n_bytes = prod(tensor.dims) * dtype.itemsize
    if tensor.data_location != proto.TensorProto.EXTERNAL:
        if spans and n_bytes >= _SMALL_BYTES and n_bytes == spans[0][1] - spans[0][0]:
            return Weight(path, spans[0][0], dtype, tuple(tensor.dims))
        return None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = Path(entries.get("location", "")), int(entries.get("offset", 0))
    if location.anchor or ".." in location.parts:
        raise ModelFileError(f"{path}: its external data, {location}, must be inside its own folder")
    if not (data := path.parent / location).is_file():
        raise ModelFileError(f"{data}: missing; {path.name} expects its external data there")
    if (end := offset + max(n_bytes, int(entries.get("length", 0)))) > (size := data.stat().st_size):
        raise ModelFileError(f"{data}: cut short: {path.name} expects {end:,} bytes or more, but it has {size:,}")
    return Weight(data, offset, dtype, tuple(tensor.dims)) if n_bytes > 0 else None


def _brief(names: list[str]) -> str:
    return ", ".join(names[:6]) + ("..." if len(names) > 6 else "")
