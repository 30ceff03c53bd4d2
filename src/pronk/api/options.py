"""The options of `pronk.load`, stated once: each is also a flag of the same name on every command that loads."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Annotated, TypedDict

from pronk.errors import OptionError

_RANGES = {"threads": (1, 1024), "context": (1, 1 << 24), "cache_tokens": (1, 1 << 30), "xlora_freeze": (0, 1 << 24)}
_PATHS = ("tokenizer", "topology", "imatrix", "calibration", "template", "draft", "xlora", "xlora_order", "anymoe")
_KINDS: dict[str, tuple[type | UnionType, str]] = {
    **dict.fromkeys(_PATHS, (str | PathLike, "a string or a path")),
    **dict.fromkeys(("revision", "providers", "device", "kv_type"), (str, "a string")),
    "speculate": (bool, "True or False"),
    "adapters": (Mapping, "a mapping from names to sources"),
}


@dataclass(frozen=True)
class Flag:
    metavar: str
    help: str
    aliases: tuple[str, ...] = ()


class WeightOptions(TypedDict, total=False):
    """Which weights to read, and what to make of them."""

    revision: Annotated[str | None, Flag("REF", "a hub model's branch, tag or commit")]
    tokenizer: Annotated[str | Path | None, Flag("SOURCE", "a tokenizer to use in place of the model's own", ("-z",))]
    merge: Annotated[
        str | Path | Sequence[str | Path | tuple[str | Path, float]] | None,  # several may each have a weight
        Flag("SOURCE", "a LoRA adapter to fold into the weights"),
    ]
    quantize: Annotated[str | None, Flag("TYPE", "quantize while loading: q4_k_m, q8_0, f16...", ("--isq",))]
    topology: Annotated[str | Path | None, Flag("FILE", "YAML that chooses a type or a device for each layer")]
    imatrix: Annotated[str | Path | None, Flag("FILE", "an importance matrix to guide quantizing")]
    calibration: Annotated[
        str | Path | None, Flag("FILE", "text on which to measure an importance matrix", ("--calibration-file",))
    ]
    threads: Annotated[int | None, Flag("N", "compute threads (default: the physical cores available)")]


class LoadOptions(WeightOptions, total=False):
    device: Annotated[str, Flag("NAME", "auto (default), cpu, webgpu, cuda or reference; cuda:1 is the second card")]
    device_layers: Annotated[str | None, Flag("MAP", 'layers for each device, such as "webgpu:16,cpu" or "0:16;1:16"')]
    memory_limit: Annotated[
        str | int | None, Flag("SIZE", "a cap on the process, such as 2GB; what does not fit is read from disk")
    ]
    providers: Annotated[str | None, Flag("NAMES", "ONNX Runtime's execution providers, separated by commas")]
    context: Annotated[int | None, Flag("N", "the most tokens in one sequence (default: the model's limit)")]
    kv_type: Annotated[str | None, Flag("TYPE", "f32, f16 or q8 (default: f32 for float32 weights, else 16 bits)")]
    cache_tokens: Annotated[int | None, Flag("N", "tokens that the KV cache holds over all sequences")]
    template: Annotated[str | Path | None, Flag("NAME", "a chat template: a file, llama2, chatml, gemma or alpaca")]
    adapters: Annotated[
        Mapping[str, str | Path] | None,
        Flag("NAME=SOURCE", "a LoRA adapter that requests may name; repeatable", ("--adapter",)),
    ]
    xlora: Annotated[str | Path | None, Flag("SOURCE", "an X-LoRA: adapters, and a classifier that mixes them")]
    xlora_order: Annotated[str | Path | None, Flag("FILE", "mistral.rs's ordering file for the X-LoRA")]
    xlora_freeze: Annotated[
        int | None,
        Flag("K", "keep the Kth new token's scalings for the rest of the reply", ("--tgt-non-granular-index",)),
    ]
    anymoe: Annotated[str | Path | None, Flag("CONFIG", "a TOML file that makes the model a mixture of fine-tunes")]
    speculate: Annotated[bool, Flag("", "guess ahead from the text so far; the output is the same (default: on)")]
    draft: Annotated[str | Path | None, Flag("MODEL", "a smaller model that guesses ahead")]


def check_options(options: Mapping[str, object]) -> None:
    """What can be told without a model."""
    for name, value in options.items():
        if name not in LoadOptions.__optional_keys__:
            raise OptionError(f"load has no option {name!r}", name)
        if value is None:
            continue
        if name in _RANGES:
            least, most = _RANGES[name]
            if not (type(value) is int and least <= value <= most):
                cause = f"{name} must be a whole number from {least} to {most:,}, not {reprlib.repr(value)}"
                raise OptionError(cause, name)
        elif name in _KINDS and not isinstance(value, _KINDS[name][0]):
            raise OptionError(f"{name} must be {_KINDS[name][1]}, not {type(value).__name__}", name)
