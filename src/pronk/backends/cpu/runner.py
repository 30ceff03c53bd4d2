"""The CPU back end's Runner: it builds one plan at load, and runs it for each batch."""

from collections.abc import Callable
from itertools import accumulate, chain, pairwise

from pronk.backends.common.checks import check_batch
from pronk.backends.common.graph import Node, Recorder, record
from pronk.backends.common.settings import Settings
from pronk.backends.cpu.buffers import Buffer, Pool
from pronk.backends.cpu.cache import allocate_caches
from pronk.backends.cpu.lowering import Workspace, lower
from pronk.backends.cpu.step import StepInputs
from pronk.backends.cpu.weights import Progress, Weights
from pronk.jit import Call, Plan, shared_team
from pronk.model import decoder as steps
from pronk.model.parts import Decoder
from pronk.model.runner import Batch, Finished

# Measured in weights times tokens.
_WORK_FOR_HELPERS = 2e6  # below this, handing out the work takes longer than doing it
_WORK_FOR_ONE_CALL = 2e10  # above this, Python gets a turn after each layer, so that Ctrl-C is heard


class CpuRunner:
    def __init__(self, decoder: Decoder, settings: Settings, progress: Progress | None = None) -> None:
        self.spec = spec = settings.spec_of(decoder)
        self._team = shared_team(settings.threads)
        self._step, self._weights = StepInputs(spec, self._team.threads), Weights()
        layers, ends = settings.layers_of(decoder), Pool()
        self._embeds, self._has_head = layers.start == 0, layers.stop == len(decoder.layers)
        stream, kept = (ends.buffer(rows, spec.width) for rows in (self._step.token_rows, self._step.output_rows))
        hidden, logits = (ends.buffer(self._step.output_rows, width) for width in (spec.width, spec.vocab_size))
        self._caches = allocate_caches(decoder, spec, settings.kv_type_of(decoder))
        space = Workspace(self._step, self._weights, self._caches, Pool())

        def stretch(compute: Callable[[Recorder, Node], Node], x: Buffer, out: Buffer) -> list[Call]:
            return lower(record(spec.width, compute), space, x, out)

        def layer(index: int) -> list[Call]:
            out = kept if index == len(decoder.layers) - 1 else stream
            return stretch(lambda ops, x: steps.run_layer(ops, decoder, index, x), stream, out)

        stretches = [stretch(lambda ops, _: steps.embed(ops, decoder), stream, stream)] if self._embeds else []
        stretches += map(layer, layers)
        if self._has_head:
            stretches.append(stretch(lambda ops, x: steps.final_hidden(ops, decoder, x), kept, hidden))
            stretches.append(stretch(lambda ops, x: steps.logits(ops, decoder, x), hidden, logits))
        stretches.insert(0, self._step.calls)
        self._plan, self._ends = Plan([*chain(*stretches)]), [0, *accumulate(map(len, stretches))]
        self._stream, self._hidden = stream.memory[:, : spec.width], hidden.memory[:, : spec.width]
        self._logits = logits.memory[:, : spec.vocab_size]

        self._weights.load(self._team, progress)
        self._n_weights = sum(matrix.n_rows * matrix.n_columns for matrix in self._weights.matrices.values())

    def submit(self, batch: Batch) -> Finished:
        n_tokens, n_outputs = check_batch(batch, self.spec)
        self._step.fill(batch, n_tokens, n_outputs)
        if not self._embeds:
            self._stream[:n_tokens] = batch.hidden
        skips_logits = self._has_head and (batch.want_hidden or not n_outputs)
        work = self._n_weights * n_tokens
        if work < _WORK_FOR_ONE_CALL:
            self._team.run(self._plan, 0, self._ends[-1 - skips_logits], work < _WORK_FOR_HELPERS)
        else:
            for start, stop in pairwise(self._ends[: len(self._ends) - skips_logits]):
                self._team.run(self._plan, start, stop)
        if not self._has_head:
            return Finished(self._stream[:n_tokens])
        return Finished((self._hidden if batch.want_hidden else self._logits)[:n_outputs])

    def release(self, sequence: int) -> None:
        """Pages are the engine's to reuse."""
