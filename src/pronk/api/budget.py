"""Hold a model to a memory limit: the user's, or the machine's if the model would not fit it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from threading import Lock
from weakref import WeakSet

from pronk.api.adapters import ADAPTERS_SHARE
from pronk.api.options import LoadOptions, WeightOptions
from pronk.api.quantizing import CALIBRATION_LENGTH
from pronk.backends.common.chain import ChainRunner
from pronk.backends.common.memory import available_memory, parse_size, resident_memory, total_memory
from pronk.backends.common.settings import Settings, position_bytes, weight_bytes
from pronk.errors import DeviceError
from pronk.model.adapters.lora import Adapter
from pronk.model.checkpoint import Checkpoint
from pronk.model.parts import Decoder, Linear, find
from pronk.model.runner import PAGE_SIZE, Runner

AdapterReader = Callable[[str | Path], Adapter]

_CACHE_SHARE = 1 / 8  # of the limit, unless the user sizes the cache
_LEAST_CONTEXT = 512
_ACTIVATIONS_PER_WIDTH = 32  # floats for each token: above what any architecture has
_SAFE_SHARE = 0.85  # of the memory that is free


def memory_limit_of(options: LoadOptions) -> int | None:
    limit = options.get("memory_limit")
    return None if limit is None else parse_size(limit, "memory_limit")


def within_budget(decoder: Decoder, settings: Settings, stages: list[range]) -> Settings:
    """Settings for these ranges of layers on the CPU, with a cache that leaves room for weights."""
    if not stages:
        return settings
    limit, n_bytes = settings.memory_limit, sum(weight_bytes(decoder, layers) for layers in stages)
    if limit is None:
        if n_bytes < total_memory() // 16 or n_bytes < (room := int(_SAFE_SHARE * available_memory())):
            return settings
        limit = room + resident_memory()
        logging.getLogger("pronk").warning(
            "The weights take %.1f GB, but %.1f GB of memory is free: some will be read from disk for every token, "
            "which is slow. Quantizing may make them fit.",
            n_bytes / 1e9,
            available_memory() / 1e9,
        )
    return replace(_with_cache_in(int(limit * _CACHE_SHARE), decoder, settings, stages), memory_limit=limit)


def _with_cache_in(n_bytes: int, decoder: Decoder, settings: Settings, stages: list[range]) -> Settings:
    kv_type, context = settings.kv_type_of(decoder), settings.context or decoder.context
    per_token = settings.n_passes * sum(position_bytes(decoder.layers[n], kv_type) for layers in stages for n in layers)
    affordable = max(n_bytes // per_token, _LEAST_CONTEXT) // PAGE_SIZE * PAGE_SIZE
    cache_tokens = settings.cache_tokens or settings.context or min(affordable, 4 * context)
    return replace(settings, cache_tokens=cache_tokens, context=min(context, cache_tokens))


def check_calibration(decoder: Decoder, options: LoadOptions) -> None:
    """It runs before the weights are loaded, and holds one layer in float32 and the states of a few texts."""
    if (limit := memory_limit_of(options)) and options.get("calibration"):
        from pronk.backends.cpu.streaming import room_for_weights
        from pronk.backends.reference.importance import TEXTS_AT_ONCE

        layer, length = decoder.layers[0], min(CALIBRATION_LENGTH, decoder.context)
        shapes = [linear.weight.shape for linear in find(layer, Linear)]
        scores, widest = layer.attention.heads.n_heads * length, max(map(max, shapes))
        activations = length * (TEXTS_AT_ONCE * decoder.width + 4 * scores + 8 * widest)
        n_floats = sum(n_rows * n_columns for n_rows, n_columns in shapes) + activations
        room = room_for_weights(limit, [], 0, decoder.vocab_size)
        _require(4 * n_floats, room, "calibration", ", or quantize once with pronk convert")


def draft_settings(decoder: Decoder, settings: Settings, options: LoadOptions) -> Settings:
    """A draft model stays in memory, with half the cache of the real one. It sits out longer sequences."""
    if not (limit := memory_limit_of(options)):
        return settings
    layers = range(len(decoder.layers))
    _require(weight_bytes(decoder, layers), limit - resident_memory(), "the draft model")
    return _with_cache_in(int(limit * _CACHE_SHARE / 2), decoder, replace(settings, context=None), [layers])


def beside_draft(settings: Settings, draft: Runner | None) -> Settings:
    """Hold back what a draft model has yet to touch: its cache and its activations."""
    if not (draft and settings.memory_limit):
        return settings
    spec = draft.spec
    n_floats = spec.max_tokens * _ACTIVATIONS_PER_WIDTH * spec.width + spec.max_outputs * spec.vocab_size
    n_bytes = 4 * n_floats + sum(group.n_pages * group.page_bytes for group in spec.cache_groups)
    _require(n_bytes, settings.memory_limit - resident_memory(), "the draft model's cache")
    return replace(settings, memory_limit=settings.memory_limit - n_bytes)


def within_limit(read: AdapterReader, runner: Runner, settings: Settings) -> AdapterReader:
    """Adapters that come after the model take their memory from its weights, which are streamed instead."""
    if not settings.memory_limit:
        return read
    from pronk.backends.cpu.runner import CpuRunner
    from pronk.formats.adapter_files import locate_adapter

    stages = runner.stages if isinstance(runner, ChainRunner) else [runner]
    if not (on_cpu := next((stage for stage in stages if isinstance(stage, CpuRunner)), None)):
        return read
    alive, one_at_a_time, n_read = WeakSet[Adapter](), Lock(), 0
    most_stored = int(settings.memory_limit * ADAPTERS_SHARE)

    def read_within(source: str | Path) -> Adapter:
        nonlocal n_read
        path = locate_adapter(source)
        on_disk = sum(file.stat().st_size for file in (path.glob("*.safetensors") if path.is_dir() else [path]))
        with one_at_a_time:
            # Idle adapters move to disk, and come back unseen from here.
            taken = max(sum(each.n_bytes for each in alive), min(n_read, most_stored))
            at_most = 3 * on_disk  # the file, and its halves widened
            _require(
                at_most,
                on_cpu.make_room(taken + at_most) - taken,
                f"{source}: reading it",
                ", or give the adapter at load",
            )
            alive.add(adapter := read(source))
            n_read += adapter.n_bytes
        return adapter

    return read_within


def _require(n_bytes: int, room_bytes: int, what: str, or_else: str = "") -> None:
    if n_bytes > room_bytes:
        amounts = f"{what} needs {n_bytes / 1e6:,.1f} MB, but the memory limit leaves {max(room_bytes, 0) / 1e6:,.1f}"
        raise DeviceError(f"{amounts}: raise it{or_else}")


def origin_of(checkpoint: Checkpoint, options: LoadOptions) -> str | None:
    """Names all that the weights come from, so that a copy on disk is reused only while it is right."""
    if options.get("merge") or options.get("anymoe"):  # these draw on further files and repositories
        return None
    given = {name: value for name, value in options.items() if name in WeightOptions.__optional_keys__}
    given.pop("threads", None)
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    split_stem = checkpoint.path.name.partition("-00001-of-")[0]
    try:
        files = [file for file in folder.iterdir() if folder == checkpoint.path or file.name.startswith(split_stem)]
        files += [Path(value).expanduser() for value in given.values() if isinstance(value, str | Path)]
        stats = {file.resolve(): file.stat() for file in sorted(files) if file.is_file()}
    except OSError:  # a folder that may not be listed; whatever reads a wrong path will report it
        return None
    # Copying and unpacking can keep a file's size and date, but not the time of its last change.
    stamps = [(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()]
    return repr((sorted(given.items()), stamps))
