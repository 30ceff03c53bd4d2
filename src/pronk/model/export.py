"""Write a model as a GGUF file, a few megabytes at a time."""

from __future__ import annotations

import os
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from pronk.errors import Error, OptionError, UnsupportedError
from pronk.formats.gguf import MAGIC, SPLIT_NAME, read_gguf
from pronk.formats.output import whole_or_nothing, writing
from pronk.model import config as configs
from pronk.model import generation
from pronk.model.architectures import QKV, SMOLLM3, Architecture
from pronk.model.checkpoint import Checkpoint
from pronk.model.config import Config
from pronk.model.mixes import find_mix
from pronk.model.parts import Decoder, Layer, Linear, Norm, find
from pronk.model.rope import YARN_BETAS, RopeConfig
from pronk.model.weights import interleaved_order, reorder
from pronk.quant.formats import Q6_K
from pronk.quant.tensor import Tensor
from pronk.text.to_gguf import gguf_metadata

Progress = Callable[[int, int], None]  # bytes written, bytes in all

_DESCRIBE_THE_OLD_FILE = ("general.architecture", "general.alignment", "general.quantized_by")


@dataclass(frozen=True)
class _Entry:
    """One tensor of the file: its parts' rows, one after another."""

    shape: tuple[int, ...]
    parts: list[Tensor]

    @property
    def n_bytes(self) -> int:
        return sum(part.n_bytes for part in self.parts)


def write_gguf(
    checkpoint: Checkpoint,
    decoder: Decoder,
    path: str | Path,
    *,
    progress: Progress | None = None,
    mix: str | None = None,
) -> list[str]:
    """Write `decoder`, which is the checkpoint's own or a rewrite of it, with the checkpoint's settings and tokenizer.

    `mix` is the name by which it was quantized, if it was. Returns the settings that the file holds and llama.cpp
    ignores. The file appears whole or not at all.
    """
    path, architecture, config = Path(path), checkpoint.architecture, checkpoint.config
    check_destination(checkpoint, path)
    _refuse_what_gguf_cannot_hold(checkpoint, decoder)
    settings, rope_tensors = configs.to_gguf(architecture, config)
    entries = {name: _Entry(tensor.shape, [tensor]) for name, tensor in rope_tensors.items()}
    entries |= _model_entries(architecture, decoder)
    tokenizer = gguf_metadata(checkpoint.load_tokenizer(), decoder.vocab_size)
    metadata = _general(checkpoint, entries) | settings | tokenizer
    if mix:
        metadata["general.file_type"] = find_mix(mix).file_type
    metadata |= generation.to_gguf(checkpoint.sampling, checkpoint.end_ids, tokenizer)
    with whole_or_nothing(path) as partial:
        _write(partial, architecture, metadata, entries, progress)
    return list(_ignored_by_llama_cpp(architecture, config))


def check_destination(checkpoint: Checkpoint, path: Path) -> None:
    """Only a GGUF model that is not an input may be replaced."""
    with writing(path):
        path.parent.stat()
        if path.exists():
            _check_replaceable(checkpoint, path)


def _check_replaceable(checkpoint: Checkpoint, path: Path) -> None:
    inputs = [checkpoint.path, Path(checkpoint.tokenizer_source or checkpoint.path)]
    if split := SPLIT_NAME.fullmatch(checkpoint.path.name):
        siblings = checkpoint.path.parent.iterdir()
        inputs += [each for each in siblings if (other := SPLIT_NAME.fullmatch(each.name)) and other[1] == split[1]]
    if any(each.exists() and path.samefile(each) for each in inputs):
        raise OptionError(f"{path} is the input; write to another file")
    if path.is_file():
        kind = "model"
        with suppress(Error):  # a damaged file may be replaced
            kind = str(read_gguf(path).metadata.get("general.type", kind))
        if kind != "model":  # an adapter or an importance matrix, which may be an input too
            raise OptionError(f"{path} is a GGUF of type {kind!r}, not a model, so it is not replaced")
        with path.open("rb") as file:
            if file.read(len(MAGIC)) in (MAGIC, b""):
                return
    raise OptionError(f"{path} exists and is not a GGUF file, so it is not replaced")


def _refuse_what_gguf_cannot_hold(checkpoint: Checkpoint, decoder: Decoder) -> None:
    architecture, config, local = checkpoint.architecture, checkpoint.config, checkpoint.config.local_rope
    features = {
        f"the activation {config.activation.value}": config.activation is not architecture.activation,
        "this RoPE scaling": config.rope.divisors and not architecture.gguf_rope_tensors,
        "RoPE scaling in the layers with a window": local and local != RopeConfig(local.n_rotated, local.theta),
        "a head apart from the embedding": architecture.gguf_always_tied and not _is_tied(decoder),
    }
    for feature, present in features.items():
        if present:
            raise UnsupportedError(f"{checkpoint.name}: a GGUF {architecture.gguf_name} cannot hold {feature}")


def _ignored_by_llama_cpp(architecture: Architecture, config: Config) -> Iterator[str]:
    has_windows = "attention.sliding_window_pattern" in architecture.gguf_defaults
    if config.window and config.window < config.context and not has_windows:
        yield f"the sliding window of {config.window}"
    if config.attention_scale != configs.llama_cpp_scale(architecture, config):
        yield "query_pre_attn_scalar"
    if config.rope.yarn_betas not in (None, YARN_BETAS):
        yield "YaRN's beta_fast and beta_slow"
    if architecture is SMOLLM3 and any(roped != (layer % 4 != 3) for layer, roped in enumerate(config.roped)):
        yield "no_rope_layers"
    if not config.renormalise:
        yield "norm_topk_prob"


def _is_tied(decoder: Decoder) -> bool:
    return decoder.head.weight is decoder.embedding.weight


def _model_entries(architecture: Architecture, decoder: Decoder) -> Iterator[tuple[str, _Entry]]:
    yield from _linear_entries("token_embd", [decoder.embedding])
    for index, layer in enumerate(decoder.layers):
        yield from ((f"blk.{index}.{name}", entry) for name, entry in _layer_entries(architecture, layer))
    yield from _norm_entries("output_norm", decoder.final_norm)
    if not _is_tied(decoder):
        yield from _linear_entries("output", [decoder.head])


def _layer_entries(architecture: Architecture, layer: Layer) -> Iterator[tuple[str, _Entry]]:
    attention = layer.attention
    norms = {
        **{"attn_norm": layer.attention_norm, "attn_q_norm": attention.q_norm, "attn_k_norm": attention.k_norm},
        **{"post_attention_norm": layer.attention_out_norm, "ffn_norm": layer.feed_forward_norm},
        "post_ffw_norm": layer.feed_forward_out_norm,
    }
    for name, norm in norms.items():
        if norm:
            yield from _norm_entries(name, norm)
    qkv_differ = len({linear.weight.format for linear in (attention.q, attention.k, attention.v)}) > 1
    groups: dict[str, list[Linear]] = {}
    for linear in find(layer, Linear):
        name = (
            linear.role if linear.role in QKV and qkv_differ else architecture.gguf_names.get(linear.role, linear.role)
        )
        if architecture.gguf_interleaves and linear.role in ("attn_q", "attn_k"):
            linear = reorder(linear, interleaved_order(linear.weight.n_rows, attention.heads.size))
        groups.setdefault(name if linear.expert is None else f"{name}_exps", []).append(linear)
    for name, linears in groups.items():
        yield from _linear_entries(name, linears)


def _linear_entries(name: str, linears: list[Linear]) -> Iterator[tuple[str, _Entry]]:
    weights = [linear.weight for linear in linears]
    if len(formats := {weight.format.name for weight in weights}) > 1:
        cause = f"GGUF keeps {linears[0].module} in one tensor, so it cannot mix {' and '.join(sorted(formats))}"
        raise UnsupportedError(cause)
    fused = sum(weight.n_rows for weight in weights), weights[0].n_columns
    yield f"{name}.weight", _Entry(fused if linears[0].expert is None else (len(weights), *weights[0].shape), weights)
    if biases := [linear.bias for linear in linears if linear.bias]:
        yield f"{name}.bias", _vector(biases)


def _norm_entries(name: str, norm: Norm) -> Iterator[tuple[str, _Entry]]:
    yield f"{name}.weight", _vector([norm.gain])
    if norm.bias:
        yield f"{name}.bias", _vector([norm.bias])


def _vector(parts: list[Tensor]) -> _Entry:
    """In float32, the only type that llama.cpp can add to or multiply its activations by."""
    values = np.concatenate([part.to_floats() for part in parts])
    return _Entry(values.shape, [Tensor.from_floats(parts[0].name, values)])


def _general(checkpoint: Checkpoint, entries: Mapping[str, _Entry]) -> dict[str, Any]:
    found = checkpoint.metadata if checkpoint.kind == "gguf" else {}
    credits = {k: v for k, v in found.items() if k.startswith("general.") and isinstance(v, str | list) and len(v)}
    counts = Counter(entry.parts[0].format for entry in entries.values() if len(entry.shape) > 1)
    commonest = counts.most_common(1)[0][0].name
    names = (f"MOSTLY_{commonest}", f"ALL_{commonest}", f"MOSTLY_{commonest}_{'M' if counts[Q6_K] > 2 else 'S'}")
    file_types = [int(gguf.LlamaFileType[name]) for name in names if name in gguf.LlamaFileType.__members__]
    return {
        "general.name": checkpoint.name,
        **{key: value for key, value in credits.items() if key not in _DESCRIBE_THE_OLD_FILE},
        **({"general.file_type": file_types[0]} if file_types else {}),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _write(
    path: Path,
    architecture: Architecture,
    metadata: Mapping[str, Any],
    entries: Mapping[str, _Entry],
    progress: Progress | None,
) -> None:
    writer = _Writer(path, architecture.gguf_name)
    for key, value in metadata.items():
        _add(writer, key, value)
    for name, entry in entries.items():
        kind = gguf.GGMLQuantizationType(entry.parts[0].format.gguf_id)
        writer.add_tensor_info(name, entry.shape, np.dtype(np.float32), entry.n_bytes, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The package's own write_tensor_data wants each tensor whole.
    done, total = 0, sum(entry.n_bytes for entry in entries.values())
    with path.open("ab") as file, ThreadPoolExecutor(1) as background:
        syncing = background.submit(os.fsync, file)  # the disk works while the next rows are made
        for entry in entries.values():
            writer.write_padding(file, file.tell())
            for _, rows in (piece for part in entry.parts for piece in part.pieces()):
                done += file.write(np.ascontiguousarray(rows).data)
                if syncing.done() and not syncing.exception():
                    syncing = background.submit(os.fsync, file)
                if progress:
                    progress(done, total)
        writer.write_padding(file, file.tell())
        file.flush()
        os.fsync(file)
        syncing.result()  # a failure is reported only once


class _Writer(gguf.GGUFWriter):
    """Packs an array at once. Item by item, a vocabulary takes longer than quantizing a small model does."""

    def _pack_val(self, val: Any, vtype: Any, add_vtype: bool, sub_type: Any = None) -> bytes:
        if isinstance(val, np.ndarray):
            items = val.tobytes()
        elif sub_type is gguf.GGUFValueType.STRING:
            items = b"".join([len(text).to_bytes(8, "little") + text for text in map(str.encode, val)])
        else:
            return super()._pack_val(val, vtype, add_vtype, sub_type)
        return struct.pack("<IIQ", vtype, sub_type, len(val)) + items


def _add(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    types = gguf.GGUFValueType
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value, types.ARRAY, types[value.dtype.name.upper()])
    elif isinstance(value, np.generic):
        writer.add_key_value(key, value.item(), types[value.dtype.name.upper()])
    elif isinstance(value, list):
        if value:  # the package refuses an empty one
            writer.add_key_value(key, value, types.ARRAY, types.STRING)
    else:
        writer.add_key_value(key, value, types.UINT32 if type(value) is int else types.get_type(value))
