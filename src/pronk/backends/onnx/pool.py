"""Run a split model's graphs within a memory limit.

Creating a session costs far more than reading its file, and holds several copies of it at once. So a float graph's
session stays open with its weights turned into inputs, and to load it is to read those into one reused buffer.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from pronk.backends.common.memory import reserve
from pronk.backends.onnx.outline import Outline, Weight, attribute_of
from pronk.backends.onnx.schema import proto
from pronk.backends.onnx.session import Runtime, blaming
from pronk.errors import DeviceError

Arrays = dict[str, NDArray[Any]]
Call = Callable[[Arrays, list[str]], list[NDArray[Any]]]  # from inputs and the names of outputs to those

LOADING_COPIES = 3  # of a graph's weights, while ONNX Runtime parses and repacks them
_SLICE_VALUES = 1 << 22  # of the head at a time
_ALIGNMENT = 64
_PACKED_COPIES = 1.5  # with sums for each block, and what the allocator keeps back
_ELEMENTWISE = ("Cast", "Constant", "Div", "Identity", "Mul", "Squeeze", "Tanh", "Unsqueeze")


def _widened_bytes(outline: Outline) -> list[int]:
    """The float32 copy of each weight that a processor without narrower products works from."""
    sizes = [4 * prod(weight.shape) for weight in outline.weights.values() if weight.dtype == np.float16]
    for node in outline.model.graph.node:
        if node.op_type == "MatMulNBits":
            sizes.append(4 * attribute_of(node, "K") * attribute_of(node, "N"))
    return sizes


class Graph:
    """A graph that needs all of its weights for every call."""

    def __init__(self, outline: Outline, runtime: Runtime) -> None:
        self.outline, self.n_bytes = outline, outline.n_bytes
        self.buffer_bytes = sum(_aligned(weight.n_bytes) for weight in outline.weights.values())
        self.kept_bytes, self.scratch_bytes = self.buffer_bytes, sum(_widened_bytes(outline))
        model = proto.ModelProto()
        model.CopyFrom(outline.model)
        inputs = [*outline.inputs.values(), *(weight.as_input(name) for name, weight in outline.weights.items())]
        del model.graph.input[:], model.graph.value_info[:]
        model.graph.input.extend(inputs)
        _share_an_arena()
        options = runtime.options(takes_turns=True)
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.use_env_allocators", "1")
        folder = str(outline.path.parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        self._session = runtime.open(outline.path, options, model.SerializeToString())

    def load(self, buffer: NDArray[np.uint8] | None) -> Call:
        """Into the shared buffer, or else into memory that goes when the result does."""
        weights = _carve(reserve((self.kept_bytes,), np.uint8) if buffer is None else buffer, self.outline.weights)
        for name, array in weights.items():
            self.outline.weights[name].read_into(array)
        return lambda inputs, outputs: self.run(inputs | weights, outputs)

    def run(self, inputs: Arrays, outputs: list[str]) -> list[NDArray[Any]]:
        with blaming(self.outline.path):
            return [array.copy() for array in self._session.run(outputs, inputs)]  # lest they fragment the arena


class PackedGraph:
    """A graph with quantized weights. Their products are fast only in a session that has repacked them as constants."""

    buffer_bytes = 0

    def __init__(self, outline: Outline, runtime: Runtime) -> None:
        self._path, self._runtime, self.n_bytes = outline.path, runtime, outline.n_bytes
        self.kept_bytes = int(_PACKED_COPIES * self.n_bytes)
        self.scratch_bytes = self.kept_bytes + LOADING_COPIES * self.n_bytes

    def load(self, buffer: NDArray[np.uint8] | None) -> Call:
        _return_freed_memory()
        options = self._runtime.options(takes_turns=True)
        options.enable_cpu_mem_arena = False
        return open_graph(self._path, self._runtime, options)


def open_graph(path: Path, runtime: Runtime, options: Any) -> Call:
    session = runtime.open(path, options)

    def call(inputs: Arrays, outputs: list[str]) -> list[NDArray[Any]]:
        with blaming(path):
            return list(session.run(outputs, inputs))

    return call


class Pool:
    """Every token visits the graphs in the same order, so evicting one only ever costs a load. The pool keeps as
    many as fit for good, and the rest take turns in the buffer. They give way to the KV cache as that grows."""

    def __init__(self, outlines: list[Outline], runtime: Runtime, limit_bytes: int, other_bytes: int) -> None:
        """`other_bytes` is what the rest of the process is expected to take."""
        self.bytes_loaded = 0
        self._limit_bytes = limit_bytes
        self._tables = outlines[0].weights if _only_gathers(outlines[0]) else None
        self._head, self._head_axes = outlines[-1], _vocabulary_axes(outlines[-1])
        self._first = Graph(_any_rows(outlines[0]) if self._tables else outlines[0], runtime)
        self._last = Graph(_slice_of(self._head, self._head_axes) if self._head_axes else self._head, runtime)
        middle = [(PackedGraph if _is_quantized(outline) else Graph)(outline, runtime) for outline in outlines[1:-1]]
        self._graphs: list[Graph | PackedGraph] = [self._first, *middle, self._last]
        self._keepable = self._graphs[bool(self._tables) : len(outlines) - bool(self._head_axes)]
        buffer_bytes = max(graph.buffer_bytes for graph in self._graphs)
        self._fixed_bytes = other_bytes + buffer_bytes + max(graph.scratch_bytes for graph in self._graphs)
        self._fixed_bytes += sum(2 * outline.model.ByteSize() for outline in outlines)
        self._kept: dict[Graph | PackedGraph, Call | None] = {}  # None until its first use
        self.make_room(0)
        self._buffer = reserve((buffer_bytes,), np.uint8)

    def make_room(self, n_bytes: int) -> None:
        """Leave this much for caches and activations, and spend the rest on weights."""
        if (room := self._limit_bytes - self._fixed_bytes - n_bytes) < 0:
            needs = f"{'with these sequences ' if n_bytes else ''}needs {-((room - self._limit_bytes) // 10**6):,} MB"
            raise DeviceError(f"memory_limit is {self._limit_bytes // 10**6:,} MB, but this model {needs}")
        for graph in self._keepable:
            if graph.kept_bytes <= room:
                room -= graph.kept_bytes
                self._kept.setdefault(graph, None)
            else:
                self._kept.pop(graph, None)

    def open(self, index: int) -> Call:
        """Good until the next call."""
        graph = self._graphs[index]
        if graph is self._first and self._tables:
            return self._look_up
        if graph is self._last and self._head_axes:
            return self._score
        if (call := self._kept.get(graph)) is None:
            call = graph.load(None if graph in self._kept else self._buffer)
            self.bytes_loaded += graph.n_bytes
            if graph in self._kept:
                self._kept[graph] = call
        return call

    def _look_up(self, inputs: Arrays, outputs: list[str]) -> list[NDArray[Any]]:
        """Run the embedding on tables of just these tokens' rows."""
        ((input_name, tokens),) = inputs.items()
        feeds = {input_name: np.arange(tokens.size, dtype=tokens.dtype).reshape(tokens.shape)}
        for name, table in (self._tables or {}).items():
            feeds[name] = rows = np.empty((tokens.size, *table.shape[1:]), table.dtype)
            for index, token in enumerate(tokens.ravel().tolist()):
                table.read_into(rows[index : index + 1], 0, token)
            self.bytes_loaded += rows.nbytes
        return self._first.run(feeds, outputs)

    def _score(self, inputs: Arrays, outputs: list[str]) -> list[NDArray[Any]]:
        """Run the head on a slice of the vocabulary at a time: it is often the largest graph by far."""
        graph, axes = self._last, self._head_axes
        vocab_size, step = _extent(self._head, axes), _extent(graph.outline, axes)
        weights, parts = _carve(self._buffer, graph.outline.weights), []
        for wanted in range(0, vocab_size, step):
            start = min(wanted, vocab_size - step)
            for name, array in weights.items():
                self._head.weights[name].read_into(array, axes[name], start)
            self.bytes_loaded += graph.n_bytes
            parts.append(graph.run(inputs | weights, outputs)[0][..., wanted - start :])
            _return_freed_memory()
        return [np.concatenate(parts, axis=-1)]


@cache
def _share_an_arena() -> None:
    """With one each, every session would keep the scratch memory of its last run."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_dead_bytes_per_chunk": 1 << 16}))


def _return_freed_memory() -> None:
    """glibc keeps the large blocks that ONNX Runtime frees, which soon adds up to hundreds of megabytes."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _aligned(n_bytes: int) -> int:
    return -(-n_bytes // _ALIGNMENT) * _ALIGNMENT


def _carve(buffer: NDArray[np.uint8], weights: dict[str, Weight]) -> Arrays:
    arrays, offset = {}, 0
    for name, weight in weights.items():
        arrays[name] = buffer[offset : offset + weight.n_bytes].view(weight.dtype).reshape(weight.shape)
        offset += _aligned(weight.n_bytes)
    return arrays


def _uses(outline: Outline) -> Iterator[proto.NodeProto]:
    return (node for node in outline.model.graph.node if outline.weights.keys() & set(node.input))


def _is_quantized(outline: Outline) -> bool:
    return any(node.op_type == "MatMulNBits" for node in outline.model.graph.node)


def _only_gathers(embed: Outline) -> bool:
    """Whether the tokens do nothing but pick rows of the weights, and the weights are used in no other way."""
    picks = [node for node in embed.model.graph.node if "input" in node.input]
    return picks == list(_uses(embed)) and all(n.op_type == "Gather" and not attribute_of(n, "axis") for n in picks)


def _any_rows(embed: Outline) -> Outline:
    return replace(embed, weights={name: replace(w, shape=(0, *w.shape[1:])) for name, w in embed.weights.items()})


def _vocabulary_axes(head: Outline) -> dict[str, int]:
    """Each weight's axis that runs over the vocabulary, if the head is one plain product. Otherwise nothing."""
    products = [node for node in head.model.graph.node if node.op_type not in _ELEMENTWISE]
    if len(products) != 1 or products != list(_uses(head)) or set(products[0].input[1:]) != head.weights.keys():
        return {}
    node = products[0]
    if node.op_type not in ("MatMul", "Gemm", "MatMulNBits") or any(len(w.shape) < 2 for w in head.weights.values()):
        return {}
    return dict.fromkeys(head.weights, 0 if node.op_type == "MatMulNBits" or attribute_of(node, "transB") else 1)


def _extent(head: Outline, axes: dict[str, int]) -> int:
    return min(head.weights[name].shape[axis] for name, axis in axes.items())


def _slice_of(head: Outline, axes: dict[str, int]) -> Outline:
    vocab_size = _extent(head, axes)
    n_slices = -(-max(prod(weight.shape) for weight in head.weights.values()) // _SLICE_VALUES)
    step = -(-vocab_size // n_slices)
    model = proto.ModelProto()
    model.CopyFrom(head.model)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "N":
            attribute.i = step
    weights = {
        name: replace(weight, shape=(*weight.shape[: axes[name]], step, *weight.shape[axes[name] + 1 :]))
        for name, weight in head.weights.items()
    }
    return Outline(head.path, model, weights)
