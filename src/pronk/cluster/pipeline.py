"""A model's layers over several workers, as one Runner.

The engine lives with the last stage. So logits, which are far larger than activations, never cross the network.
If the head is tied to the embedding, the last stage also looks up the tokens, so that no other need hold a copy.
"""

import itertools
import pickle
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import ray
from numpy.typing import NDArray

from pronk.api.budget import origin_of, within_budget
from pronk.api.options import LoadOptions
from pronk.api.placement import GPU_BACK_ENDS, gpus, parse_device
from pronk.api.quantizing import topology_of
from pronk.api.runners import stage_runner
from pronk.api.weights import checkpoint_of, prepare_decoder
from pronk.backends.common.chain import chained_spec
from pronk.backends.common.memory import total_memory
from pronk.backends.common.settings import Settings, weight_bytes
from pronk.backends.cpu.runner import CpuRunner
from pronk.cluster.slots import plain_errors
from pronk.cluster.worker import Worker, naming_node, with_own_card
from pronk.errors import ModelFileError, OptionError
from pronk.model.adapters.lora import Adapter, Blend
from pronk.model.parts import Decoder
from pronk.model.runner import Batch, Runner, RunnerSpec

Floats = NDArray[np.float32]
Room = tuple[str | None, int]  # the node, if its workers share this memory; and the bytes


def split_layers(sizes: Sequence[int], memories: Sequence[float]) -> list[range]:
    """Successive ranges of layers of these sizes, such that the fullest worker is as empty as it can be."""
    if len(memories) > len(sizes):
        raise OptionError(f"{len(memories)} stages are more than the model's {len(sizes)} layers", "stages")
    ends = [0, *itertools.accumulate(sizes)]
    best = {0: (0.0, [0])}  # for each number of layers placed so far: the fullest worker's share, and the cuts
    for memory in memories:
        best = {
            stop: min(
                (max(share, (ends[stop] - ends[start]) / memory), [*cuts, stop])
                for start, (share, cuts) in best.items()
                if start < stop
            )
            for stop in range(min(best) + 1, len(ends))
        }
    return list(itertools.starmap(range, itertools.pairwise(best[len(sizes)][1])))


class Stage(Worker):
    """The actor of any stage but the last. Ray runs its calls in the order in which they were made."""

    @ray.method(concurrency_group="pulse")
    def pulse(self) -> None:
        """Answers even while the stage loads or computes."""

    def open(self, source: str | Path, settings: Settings, options: LoadOptions, sizes: list[int]) -> Room:
        """Apart from `load`, so that a wrong file is reported before any stage spends minutes loading."""
        self._options = options = with_own_card(options)
        with naming_node():
            checkpoint = checkpoint_of(source, options)
            self._decoder = prepare_decoder(checkpoint, options, False, options.get("anymoe"))
            if layer_sizes(self._decoder, _lends(self._decoder, options)) != sizes:
                raise ModelFileError(f"{source} differs from the last stage's model of that name")
        self._settings = replace(settings, origin=origin_of(checkpoint, options))
        return _room(settings, options)

    def load(self, layers: range) -> RunnerSpec:
        with naming_node():
            self._runner = _load_layers(self._decoder, replace(self._settings, layers=layers), self._options)
        self._adapters: dict[int, Adapter] = {}
        return self._runner.spec

    def keep(self, number: int, adapter: Adapter) -> None:
        self._adapters[number] = adapter

    def drop(self, number: int) -> None:
        del self._adapters[number]

    def step(self, message: bytes, hidden: bytes) -> bytes:
        """Activations travel as bytes, which Ray passes on without serializing them."""
        chunks = pickle.loads(message)
        for chunk in chunks:
            if chunk.adapter is not None:
                numbers, weights = chunk.adapter
                chunk.adapter = Blend(tuple(self._adapters[number] for number in numbers), weights)
        return (
            self._runner.submit(Batch(chunks, hidden=_rows(hidden, self._runner) if hidden else None))
            .result()
            .tobytes()
        )


@dataclass(slots=True)
class _Arriving:
    """A batch on its way through the earlier stages. The last runs once the engine asks for the result."""

    batch: Batch
    hidden: Any  # Ray's reference to the activations
    last: Runner

    def result(self) -> Floats:
        with plain_errors():
            hidden = _rows(ray.get(self.hidden), self.last)
        return self.last.submit(replace(self.batch, hidden=hidden)).result()


class PipelineRunner:
    def __init__(
        self, earlier: Sequence[Any], source: str | Path, decoder: Decoder, settings: Settings, options: LoadOptions
    ) -> None:
        """`earlier` are `Stage` actors. All stages load at once."""
        if (topology := topology_of(options)) and any(topology.device_of(each.attention.q) for each in decoder.layers):
            raise OptionError("a topology that names devices cannot go with stages", "topology")
        self._lends, own = _lends(decoder, options), with_own_card(options)
        sizes = layer_sizes(decoder, self._lends)
        with plain_errors():
            rooms = ray.get([stage.open.remote(source, settings, options, sizes) for stage in earlier])
            rooms.append(_room(settings, own))
            sharers = Counter(node for node, _ in rooms)
            *firsts, last = split_layers(sizes, [n_bytes / (sharers[node] if node else 1) for node, n_bytes in rooms])
            loading = [stage.load.remote(layers) for stage, layers in zip(earlier, firsts, strict=True)]
            self._last = _load_layers(decoder, replace(settings, layers=last), own)
            specs = [*ray.get(loading), self._last.spec]
        self.spec, self._earlier = replace(chained_spec(specs), depth=len(specs)), earlier
        self._numbers = weakref.WeakKeyDictionary[Adapter, int]()
        self._counter, self._unused = itertools.count(), list[int]()

    def submit(self, batch: Batch) -> _Arriving:
        while self._unused:
            self._tell_all("drop", self._unused.pop())
        chunks = [
            replace(chunk, adapter=(tuple(map(self._number, blend.adapters)), blend.weights))
            if isinstance(blend := chunk.adapter, Blend)
            else chunk
            for chunk in batch.chunks
        ]
        message = pickle.dumps(chunks)
        hidden = cast(CpuRunner, self._last).embed(batch).tobytes() if self._lends else b""
        for stage in self._earlier:
            hidden = stage.step.remote(message, hidden)
        return _Arriving(batch, hidden, self._last)

    def release(self, sequence: int) -> None:
        """Pages are the engine's to reuse."""

    def _number(self, adapter: Adapter) -> int:
        """An adapter travels once, and the stages keep it for as long as it lives here."""
        if adapter not in self._numbers:
            self._numbers[adapter] = number = next(self._counter)
            self._tell_all("keep", number, adapter)
            weakref.finalize(adapter, self._unused.append, number)
        return self._numbers[adapter]

    def _tell_all(self, method: str, *arguments: object) -> None:
        for stage in self._earlier:
            getattr(stage, method).remote(*arguments)


def _rows(hidden: bytes, runner: Runner) -> Floats:
    return np.frombuffer(hidden, np.float32).reshape(-1, runner.spec.width)


def layer_sizes(decoder: Decoder, lends: bool) -> list[int]:
    """With the head in the last; and the embedding in the first, unless the last stage `lends` its own."""
    sizes = [weight_bytes(decoder, range(index, index + 1)) for index in range(len(decoder.layers))]
    sizes[0] -= lends * decoder.embedding.weight.n_bytes
    return sizes


def _lends(decoder: Decoder, options: LoadOptions) -> bool:
    """Not under a memory limit, where the head may have to be read from disk."""
    is_tied = decoder.head.weight is decoder.embedding.weight
    return is_tied and parse_device(options["device"]).back_end == "cpu" and not options.get("memory_limit")


def _room(settings: Settings, options: LoadOptions) -> Room:
    device = parse_device(options["device"])
    cards = gpus(device.back_end) if device.back_end in GPU_BACK_ENDS else []
    own = next((card.memory_bytes for card in cards if card.index == device.index), settings.memory_limit)
    return (None, own) if own else (ray.get_runtime_context().get_node_id(), total_memory())


def _load_layers(decoder: Decoder, settings: Settings, options: LoadOptions) -> Runner:
    if (device := parse_device(options["device"])).back_end != "cpu":
        return stage_runner(decoder, settings, device, False)
    settings = within_budget(decoder, settings, [settings.layers_of(decoder)])
    return CpuRunner(decoder, settings, embeds=not _lends(decoder, options))
