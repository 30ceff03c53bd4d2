"""What a model's files say about generating from it: sampling defaults, and the tokens that end a reply."""

import reprlib
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np

from pronk.model.settings import Key, Settings

# generation_config.json's keys are also the names of our own options.
_SAMPLING: dict[Key, Any] = {
    Key("temperature", "general.sampling.temp"): float,
    Key("top_k", "general.sampling.top_k"): int,
    Key("top_p", "general.sampling.top_p"): float,
    Key("min_p", "general.sampling.min_p"): float,
    Key("repetition_penalty", "general.sampling.penalty_repeat"): float,
}
_EOS = Key("eos_token_id", "tokenizer.ggml.eos_token_id")
_SPARE_END_KEYS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
_END_LIST = "tokenizer.ggml.eos_token_ids"
_END_KEYS: tuple[Key | str, ...] = (_EOS, _END_LIST, *_SPARE_END_KEYS)


def read_sampling(settings: Settings) -> dict[str, Any]:
    values = {key.hf: settings.get(key, kind) for key, kind in _SAMPLING.items() if settings.raw(key) != -1}
    if settings.get("do_sample", bool) is False:
        values["temperature"] = 0.0
    # Six digits undo GGUF's rounding to float32.
    return {name: float(f"{v:.6g}") if isinstance(v, float) else v for name, v in values.items() if v is not None}


def read_end_ids(sources: Iterable[Settings], vocab_size: int) -> frozenset[int]:
    """Some real configs hold ids outside the vocabulary, such as StarCoder2's default and -1 for "none"."""
    ids = set()
    for settings, key in product(sources, _END_KEYS):
        for value in values if isinstance(values := settings.raw(key), list) else [values]:
            if type(value) in (int, float) and value % 1 == 0:
                ids.add(int(value))
            elif value is not None:
                raise settings.invalid(f"{settings.name(key)} holds {reprlib.repr(value)}, which is not a token id")
    return frozenset(each for each in ids if 0 <= each < vocab_size)


def to_gguf(sampling: Mapping[str, Any], end_ids: frozenset[int], tokenizer: Mapping[str, Any]) -> dict[str, Any]:
    """Metadata to add to the tokenizer's. llama.cpp has room for three end tokens, and ignores the full list."""
    metadata = {key.gguf: kind(sampling[key.hf]) for key, kind in _SAMPLING.items() if key.hf in sampling}
    if "top_k" in sampling:  # llama.cpp reads it as signed
        metadata["general.sampling.top_k"] = np.int32(sampling["top_k"])
    keys = (_EOS.gguf, *_SPARE_END_KEYS)
    unnamed = sorted(end_ids - {tokenizer.get(key) for key in keys})
    metadata |= zip((key for key in keys if key not in tokenizer), unnamed, strict=False)
    return metadata | ({_END_LIST: np.array(sorted(end_ids), np.int32)} if end_ids else {})
