"""Hold a model to a memory limit: the user's, or the machine's if the model would not fit it."""

import logging
from dataclasses import replace
from pathlib import Path

from pronk.api.options import LoadOptions, WeightOptions
from pronk.backends.common.memory import available_memory, parse_size, resident_memory, total_memory
from pronk.backends.common.settings import Settings, position_bytes, weight_bytes
from pronk.model.checkpoint import Checkpoint
from pronk.model.parts import Decoder
from pronk.model.runner import PAGE_SIZE

_CACHE_SHARE = 1 / 8  # of the limit, unless the user sizes the cache
_LEAST_CONTEXT = 512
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
    kv_type, context = settings.kv_type_of(decoder), settings.context or decoder.context
    per_token = sum(position_bytes(decoder.layers[index], kv_type) for layers in stages for index in layers)
    affordable = max(int(limit * _CACHE_SHARE) // per_token, _LEAST_CONTEXT) // PAGE_SIZE * PAGE_SIZE
    cache_tokens = settings.cache_tokens or settings.context or min(affordable, 4 * context)
    return replace(settings, memory_limit=limit, cache_tokens=cache_tokens, context=min(context, cache_tokens))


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
        files += [Path(value) for value in given.values() if isinstance(value, str | Path)]
        stats = {file.resolve(): file.stat() for file in sorted(files) if file.is_file()}
    except OSError:  # a folder that may not be listed; whatever reads a wrong path will report it
        return None
    stamps = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]
    return repr((sorted(given.items()), stamps))
