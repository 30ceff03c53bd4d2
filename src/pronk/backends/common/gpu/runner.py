"""The Runner of every GPU back end. A step is one upload, one prepared program and one read-back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.checks import check_batch
from pronk.backends.common.gpu.adapters import AdapterStore
from pronk.backends.common.gpu.buffers import Growing, Pool, Value
from pronk.backends.common.gpu.cache import Cache
from pronk.backends.common.gpu.device import Device, refuse_after_fork
from pronk.backends.common.gpu.footprint import fitted_spec, footprint, linears_of
from pronk.backends.common.gpu.kernels import SHORTLIST_FLOATS, power_of_two, stride
from pronk.backends.common.gpu.lowering import Lowering, Workspace
from pronk.backends.common.gpu.shortlist import Logits, output_cuts
from pronk.backends.common.gpu.step import Shape, StepTable
from pronk.backends.common.gpu.weights import Weights
from pronk.backends.common.graph import Graph, record
from pronk.backends.common.settings import Settings
from pronk.jit import shared_team
from pronk.model import decoder as steps
from pronk.model.adapters.lora import Blend, adaptable
from pronk.model.parts import Decoder
from pronk.model.runner import Batch, Cut, Pending

Progress = Callable[[int, int], object]  # bytes done, bytes in all

_FIRST_TABLE_BYTES = 1 << 20
_MAX_PROGRAMS = 128


@dataclass
class Timings:
    """Totals since the load. Assign a fresh one to start again."""

    steps: int = 0
    dispatches: int = 0
    read_bytes: int = 0
    preparing_seconds: float = 0.0  # making programs for new shapes of batch
    queueing_seconds: float = 0.0  # the rest of `submit`
    computing_seconds: float = 0.0  # waiting for the results after that


@dataclass(frozen=True)
class _Program:
    prepared: Any
    n_launches: int
    input: Value
    result: Value
    read_back: Value  # the result, or its shortlist


@dataclass(frozen=True)
class _Started:
    result: Callable[[], NDArray[np.float32]]


class GpuRunner:
    def __init__(self, device: Device, decoder: Decoder, settings: Settings, progress: Progress | None = None) -> None:
        self.device, self.timings = device, Timings()
        self.spec = spec = fitted_spec(device, decoder, settings)
        self._decoder, self._layers = decoder, settings.layers_of(decoder)
        self._has_head = self._layers.stop == len(decoder.layers)
        attentions = [decoder.layers[index].attention for index in self._layers]
        self._table = StepTable(spec, attentions, device.few_rows, device.queries_per_task)
        self._step = Growing(device, min(_FIRST_TABLE_BYTES, device.max_buffer_bytes), "i32")
        self._programs: dict[Shape, _Program] = {}  # the least recently used first
        self._can_shortlist = self._has_head and spec.vocab_size > SHORTLIST_FLOATS
        self._logits = Logits(spec.max_outputs, spec.vocab_size)

        done, total = 0, footprint(decoder, settings).weight_bytes

        def report(n_bytes: int) -> None:
            nonlocal done
            done += n_bytes
            if progress:
                progress(done, total)

        self._space = Workspace(
            device,
            spec,
            Weights(device, shared_team(settings.threads), report),
            Cache(device, decoder, spec, settings.kv_type_of(decoder)),
            AdapterStore(device, linears_of(decoder, self._layers)),
            Pool(device),
            self._table.turns,
        )
        self._lower(Shape(spec.max_tokens, spec.max_outputs))  # which uploads the weights and takes the scratch

    def submit(self, batch: Batch) -> Pending:
        began, timings = perf_counter(), self.timings
        refuse_after_fork(self.device.info.back_end)
        n_tokens, n_outputs = check_batch(batch, self.spec)
        rank = self._admit_adapters(batch)
        cuts = output_cuts(batch) if self._can_shortlist and not batch.want_hidden else []
        shape = self._table.shape(batch, n_tokens, n_outputs, bool(cuts), rank)
        words, n_pages = self._table.fill(batch, n_tokens, shape, self._space.adapters.numbers)
        if n_pages > self._space.cache.n_pages:
            self._programs.clear()
            self._space.cache.grow(n_pages)
        if words.nbytes > self._step.n_bytes:
            self._programs.clear()
            self._step.grow(power_of_two(words.nbytes))
        preparing = perf_counter()
        program = self._program(shape)
        preparing = perf_counter() - preparing

        self.device.write(self._step.memory, 0, words)
        if self._layers.start:
            hidden = np.zeros((n_tokens, stride(self.spec.width)), np.float32)
            hidden[:, : self.spec.width] = batch.hidden
            self.device.write(program.input.memory, 0, hidden)
        n_rows, read_back = n_outputs if self._has_head else n_tokens, program.read_back
        self.device.start(program.prepared, read_back.memory, 4 * n_rows * stride(read_back.width))
        timings.steps += 1
        timings.dispatches += program.n_launches
        timings.preparing_seconds += preparing
        timings.queueing_seconds += perf_counter() - began - preparing
        return _Started(partial(self._result, program, cuts))

    def release(self, sequence: int) -> None:
        """Pages are the engine's to reuse."""

    def _result(self, program: _Program, cuts: list[Cut]) -> NDArray[np.float32]:
        began, width = perf_counter(), program.read_back.width
        rows = self.device.fetch().reshape(-1, stride(width))[:, :width]
        self.timings.computing_seconds += perf_counter() - began
        self.timings.read_bytes += rows.nbytes
        if not cuts:
            return rows
        logits = self._logits.rows[: len(cuts)]
        for n, (row, shortlist, cut) in enumerate(zip(logits, rows, cuts, strict=True)):
            if not self._logits.fill(n, shortlist, cut):
                row[:] = self.device.read(program.result.memory, 4 * n * stride(len(row)), row.nbytes)
                self.timings.read_bytes += row.nbytes
        return logits

    def _admit_adapters(self, batch: Batch) -> int:
        """Returns the greatest rank that any row's adapters have together."""
        store, blends = self._space.adapters, {c.adapter for c in batch.chunks if isinstance(c.adapter, Blend)}
        adapters = {adapter for blend in blends for adapter in blend.adapters}
        if not all(adapter in store.numbers for adapter in adapters):
            self._programs = {shape: program for shape, program in self._programs.items() if not shape.roles}
            store.admit(adapters)
        return max((sum(store.ranks[adapter] for adapter in blend.adapters) for blend in blends), default=0)

    def _program(self, shape: Shape) -> _Program:
        if not (program := self._programs.pop(shape, None)):
            lowering, result = self._lower(shape)
            read_back = lowering.shortlist(result) if shape.shortlists else result
            prepared = self.device.prepare(lowering.launches)
            program = _Program(prepared, len(lowering.launches), lowering.input, result, read_back)
            if len(self._programs) == _MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        self._programs[shape] = program
        return program

    def _lower(self, shape: Shape) -> tuple[Lowering, Value]:
        lowering = Lowering(self._space, shape, self._step.memory)
        x = lowering.input
        for graph in self._graphs(shape):
            x = lowering.lower(graph, x)
        return lowering, x

    def _graphs(self, shape: Shape) -> list[Graph]:
        decoder = adaptable(self._decoder, shape.roles) if shape.roles else self._decoder
        stretches: list[Callable[..., object]] = []
        if not self._layers.start:
            stretches.append(lambda ops, _: steps.embed(ops, decoder))
        stretches += [lambda ops, x, index=index: steps.run_layer(ops, decoder, index, x) for index in self._layers]
        if self._has_head:
            stretches.append(lambda ops, x: steps.final_hidden(ops, decoder, x))
            if not shape.want_hidden:
                stretches.append(lambda ops, x: steps.logits(ops, decoder, x))
        return [record(decoder.width, stretch) for stretch in stretches]
