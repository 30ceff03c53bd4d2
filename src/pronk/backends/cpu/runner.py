"""The CPU back end's Runner: it builds one plan at load, and runs it for each batch.

A second plan over the same weights, built when it is first needed, runs the batches that have adapters.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.blends import adapted_roles
from pronk.backends.common.checks import check_batch
from pronk.backends.common.graph import Node, Recorder, record
from pronk.backends.common.settings import Settings
from pronk.backends.cpu.adapters import AdapterInputs
from pronk.backends.cpu.buffers import Buffer, Pool
from pronk.backends.cpu.cache import allocate_caches
from pronk.backends.cpu.lowering import Workspace, lower
from pronk.backends.cpu.step import StepInputs
from pronk.backends.cpu.weights import Progress, Weights
from pronk.jit import Call, Plan, shared_team
from pronk.model import decoder as steps
from pronk.model.adapters.lora import adaptable
from pronk.model.parts import Decoder, Norm
from pronk.model.runner import Batch, Finished

if TYPE_CHECKING:
    from pronk.backends.cpu.streaming import Streamer

# Measured in weights times tokens.
_WORK_FOR_HELPERS = 2e6  # below this, handing out the work takes longer than doing it
_WORK_FOR_ONE_CALL = 2e10  # above this, Python gets a turn after each layer, so that Ctrl-C is heard


class CpuRunner:
    def __init__(
        self,
        decoder: Decoder,
        settings: Settings,
        progress: Progress | None = None,
        watch: Sequence[Norm] = (),
        embeds: bool = True,
    ) -> None:
        """After each step, `watched` gives the results of the norms in `watch`.

        Without `embeds`, even the first layer takes `Batch.hidden`, and the embedding is not loaded.
        """
        self.spec = spec = settings.spec_of(decoder, adapts=True)
        self._team = shared_team(settings.threads)
        self._step, self._weights = step, weights = StepInputs(spec, self._team.threads), Weights()
        self._decoder, self._layers = decoder, settings.layers_of(decoder)
        self._embeds, self._has_head = embeds and self._layers.start == 0, self._layers.stop == len(decoder.layers)
        ends = Pool()
        self._stream, self._kept = (ends.buffer(rows, spec.width) for rows in (step.token_rows, step.output_rows))
        self._hidden, self._logits = (ends.buffer(step.output_rows, width) for width in (spec.width, spec.vocab_size))
        watched = {norm: ends.buffer(step.token_rows, spec.width) for norm in watch}
        caches = allocate_caches(decoder, spec, settings)
        self._space = Workspace(step, weights, caches, Pool(), AdapterInputs(decoder, step), watched)
        self._plain = self._adapted = self._build(decoder)
        self._roles: frozenset[str] = frozenset()  # that the second plan adapts

        self._spare_bytes = 0
        self._streamer = self._load(settings, progress)
        self._n_weights = sum(matrix.n_rows * matrix.n_columns for matrix in weights.matrices.values())

    def submit(self, batch: Batch) -> Finished:
        n_tokens, n_outputs = check_batch(batch, self.spec)
        self._step.fill(batch, n_tokens, n_outputs)
        plan, ends = self._plan_for(batch)
        width = self.spec.width
        if not self._embeds:
            self._stream.memory[:n_tokens, :width] = batch.hidden
        skips_logits = self._has_head and (batch.want_hidden or not n_outputs)
        work = self._n_weights * n_tokens
        if work < _WORK_FOR_ONE_CALL and not self._streamer:
            self._team.run(plan, 0, ends[-1 - skips_logits], work < _WORK_FOR_HELPERS)
        else:
            for stretch, (start, stop) in enumerate(pairwise(ends[: len(ends) - skips_logits])):
                with self._streamer.holding(stretch) if self._streamer else nullcontext():
                    self._team.run(plan, start, stop)
        if not self._has_head:
            return Finished(self._stream.memory[:n_tokens, :width])
        if batch.want_hidden:
            return Finished(self._hidden.memory[:n_outputs, :width])
        return Finished(self._logits.memory[:n_outputs, : self.spec.vocab_size])

    def embed(self, batch: Batch) -> NDArray[np.float32]:
        """[tokens, width], for a pipeline's first stage. Only from a last stage, whose tied head is the embedding."""
        n_tokens, n_outputs = check_batch(batch, self.spec)
        self._step.fill(batch, n_tokens, n_outputs)
        plan, ends = self._plan_for(batch)
        with self._streamer.holding(len(ends) - 2) if self._streamer else nullcontext():  # the head's stretch
            self._team.run(plan, ends[-1], alone=True)
        return self._stream.memory[:n_tokens, : self.spec.width]

    def release(self, sequence: int) -> None:
        """Pages are the engine's to reuse."""

    def make_room(self, n_bytes: int) -> int:
        """Under a memory limit: the bytes left for what is loaded later. Weights give way to `n_bytes` if they can."""
        return self._streamer.make_room(n_bytes) if self._streamer else self._spare_bytes

    def watched(self, norm: Norm) -> NDArray[np.float32]:
        """[max_tokens, width], of which the last step's rows come first."""
        return self._space.watched[norm].memory[:, : self.spec.width]

    def _load(self, settings: Settings, progress: Progress | None) -> "Streamer | None":
        if settings.memory_limit:
            from pronk.backends.cpu.streaming import Streamer, room_for_weights

            (plan, ends), matrices = self._plain, list(self._weights.matrices.values())
            cache_bytes = sum({id(each.pool): each.pool.nbytes for each in self._space.caches.values()}.values())
            room = room_for_weights(settings.memory_limit, plan.calls, cache_bytes, self.spec.vocab_size)
            self._spare_bytes = room - sum(matrix.n_bytes for matrix in matrices)
            if self._spare_bytes < 0:
                stretches = [plan.calls[start:stop] for start, stop in pairwise(ends)]
                return Streamer(matrices, stretches, room, settings.origin, self._team, progress)
        self._weights.load(self._team, progress)
        return None

    def _plan_for(self, batch: Batch) -> tuple[Plan, list[int]]:
        if not (roles := adapted_roles(batch)):
            return self._plain
        if not roles <= self._roles:
            self._adapted = self._build(adaptable(self._decoder, self._roles | roles))
            self._roles |= roles
        self._space.adapters.fill(batch)
        return self._adapted

    def _build(self, decoder: Decoder) -> tuple[Plan, list[int]]:
        """A plan, and where each of its stretches ends."""
        stream, kept = self._stream, self._kept

        def stretch(compute: Callable[[Recorder, Node], Node], x: Buffer, out: Buffer) -> list[Call]:
            return lower(record(decoder.width, compute), self._space, x, out)

        def layer(index: int) -> list[Call]:
            out = kept if index == len(decoder.layers) - 1 else stream
            return stretch(lambda ops, x: steps.run_layer(ops, decoder, index, x), stream, out)

        def lookup() -> list[Call]:
            return stretch(lambda ops, _: steps.embed(ops, decoder), stream, stream)

        stretches = [lookup()] if self._embeds else []
        stretches += map(layer, self._layers)
        if self._has_head:
            stretches.append(stretch(lambda ops, x: steps.final_hidden(ops, decoder, x), kept, self._hidden))
            stretches.append(stretch(lambda ops, x: steps.logits(ops, decoder, x), self._hidden, self._logits))
        stretches.insert(0, self._step.calls)
        lends = self._has_head and not self._embeds and decoder.head.weight is decoder.embedding.weight
        past_the_end = lookup() if lends else []  # for `embed`
        return Plan([*chain(*stretches), *past_the_end]), [0, *accumulate(map(len, stretches))]
