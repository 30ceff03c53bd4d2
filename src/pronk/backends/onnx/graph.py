"""Build an ONNX graph, and write it with its weights a few megabytes at a time."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper

from pronk.backends.onnx.outline import GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD

CONTRIB = "com.microsoft"
EMBEDDED_BYTES = 2_000_000_000  # a protobuf ends at 2 GiB
_OPSET, _IR_VERSION = 20, 9
_PAGE = 4096  # external data at such offsets can be mapped


@dataclass(frozen=True)
class Stream:
    """A weight whose bytes are made as they are written."""

    dtype: DTypeLike
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[NDArray[Any]]]

    @property
    def n_bytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize


def element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class GraphBuilder:
    """Values are names. Asking twice for the same node gives one node, so layers share masks and RoPE tables."""

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="pronk")
        self._names: dict[Hashable, str] = {}
        self._streams: dict[str, Stream] = {}
        self._output_names: dict[str, str] = {}

    @property
    def n_bytes(self) -> int:
        return sum(stream.n_bytes for stream in self._streams.values())

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def output(self, value: str, name: str, dtype: DTypeLike, shape: Sequence[int | str], first: bool = False) -> None:
        self._output_names[value] = name
        place = 0 if first else len(self._graph.output)
        self._graph.output.insert(place, helper.make_tensor_value_info(name, element_type(dtype), shape))

    def weight(self, name: str, stream: Stream) -> str:
        self._streams.setdefault(name, stream)
        return name

    def node(self, op: str, *inputs: Any, domain: str = "", **attributes: Any) -> str:
        """An input that is no name is a constant: int64 or float32."""
        names = [each if isinstance(each, str) else self._constant(np.array(each)) for each in inputs]
        if (key := (op, *names, repr(attributes))) not in self._names:
            self._names[key] = name = f"{op}_{len(self._names)}"
            self._graph.node.append(helper.make_node(op, names, [name], name, domain=domain, **attributes))
        return self._names[key]

    def _constant(self, array: NDArray[Any]) -> str:
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._names:
            self._names[key] = f"constant_{len(self._names)}"
            self._graph.initializer.append(onnx.numpy_helper.from_array(array, self._names[key]))
        return self._names[key]

    def write(self, path: Path, advance: Callable[[int], None]) -> None:
        """`advance` is told of each piece's bytes."""
        for node in self._graph.node:
            for names in (node.input, node.output):
                names[:] = [self._output_names.get(name, name) for name in names]
        tensors = {
            name: onnx.TensorProto(name=name, data_type=element_type(stream.dtype), dims=stream.shape)
            for name, stream in self._streams.items()
        }
        parts: list[bytes | Stream] = []
        if self.n_bytes > EMBEDDED_BYTES:
            self._write_external(path.with_name(f"{path.name}_data"), tensors, advance)
        else:  # fields may come in any order, so each weight's bytes can follow the rest of its message
            for name, stream in self._streams.items():
                head = tensors[name].SerializeToString() + _field(RAW_DATA_FIELD, stream.n_bytes)
                parts += [_field(INITIALIZER_FIELD, len(head) + stream.n_bytes) + head, stream]
        parts.insert(0, self._graph.SerializeToString())
        domains = sorted({node.domain for node in self._graph.node})
        opsets = [helper.make_opsetid(domain, 1 if domain else _OPSET) for domain in domains]
        model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="pronk", opset_import=opsets)
        graph_bytes = sum(len(part) if isinstance(part, bytes) else part.n_bytes for part in parts)
        _write(path, [model.SerializeToString(), _field(GRAPH_FIELD, graph_bytes), *parts], advance)

    def _write_external(self, path: Path, tensors: dict[str, onnx.TensorProto], advance: Callable[[int], None]) -> None:
        parts: list[bytes | Stream] = []
        offset = 0
        for name, stream in self._streams.items():
            tensors[name].data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": path.name, "offset": offset, "length": stream.n_bytes}.items():
                tensors[name].external_data.add(key=key, value=str(value))
            parts += [stream, padding := bytes(-stream.n_bytes % _PAGE)]
            offset += stream.n_bytes + len(padding)
        self._graph.initializer.extend(tensors.values())
        _write(path, parts, advance)


def _field(number: int, length: int) -> bytes:
    """The start of a protobuf field with this many bytes of content."""
    groups = [length >> shift & 0x7F for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def _write(path: Path, parts: list[bytes | Stream], advance: Callable[[int], None]) -> None:
    with path.open("wb") as file:
        for part in parts:
            if isinstance(part, bytes):
                file.write(part)
            else:
                for piece in part.pieces():
                    advance(file.write(np.ascontiguousarray(piece).data))
        file.flush()
        os.fsync(file.fileno())
