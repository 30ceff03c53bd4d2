"""Show a model's settings, metadata and tensors, and the memory that it needs with these options. Nothing is loaded."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING

from pronk.cli import flags
from pronk.cli.tables import print_table, size_text

if TYPE_CHECKING:
    from pronk.api.describe import Description, TensorPlan

_LONGEST_VALUE = 80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--summary", action="store_true", help="leave out the metadata and the tensors")
    flags.add_load_flags(parser)


def run(args: argparse.Namespace) -> None:
    from pronk.api.describe import describe
    from pronk.api.onnx import check_onnx_options, describe_onnx, is_onnx

    if is_onnx(args.model, args.revision):
        check_onnx_options(flags.load_options(args))
        print_table(describe_onnx(args.model, args.revision).items())
        return
    description = describe(args.model, flags.load_options(args))
    if not args.summary:
        print_table(
            [("METADATA", ""), *((key, _brief(value)) for key, value in description.checkpoint.metadata.items())]
        )
        print()
        print_table([("TENSOR", "SHAPE", "TYPE", "SIZE"), *map(_tensor_row, description.tensors)])
        print()
    print_table(_summary(description))


def _brief(value: object) -> str:
    if isinstance(value, Sized) and not isinstance(value, str | dict) and len(value) > 8:
        return f"[{len(value):,} items]"
    text = str(value)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def _tensor_row(tensor: TensorPlan) -> tuple[str, ...]:
    kind = str(tensor.stored) if tensor.loaded is tensor.stored else f"{tensor.stored} -> {tensor.loaded}"
    if tensor.loaded is not tensor.wanted:
        kind += f" (fallback from {tensor.wanted})"
    return tensor.name, " x ".join(map(str, tensor.shape)), kind, size_text(tensor.n_bytes)


def _summary(description: Description) -> Iterator[tuple[str, object]]:
    checkpoint, settings, total = description.checkpoint, description.settings, description.n_parameters
    config, context = checkpoint.config, settings.context or 0
    yield "model", f"{checkpoint.name} ({checkpoint.kind})"
    yield "architecture", checkpoint.architecture.name
    yield "parameters", f"{total:,}"
    yield "layers", config.n_layers
    yield "width", f"{config.width}, feed-forward {config.expert_width or config.inner_width}"
    yield "heads", f"{config.n_heads} of size {config.head_size}, over {config.n_kv_heads} KV heads"
    if config.n_experts:
        yield "experts", f"{config.n_experts_used} of {config.n_experts} for each token"
    if config.window and any(config.windowed):
        yield "sliding window", f"{config.window:,} in {sum(config.windowed)} layers"
    yield "vocabulary", f"{checkpoint.decoder.vocab_size:,}{', with a tied head' * config.tied}"
    yield "context", f"{context:,}"
    shares = description.parameters_by_format.most_common()
    yield "weight types", ", ".join(f"{form} {count / total:.1%}" for form, count in shares)
    if fallbacks := [tensor for tensor in description.tensors if tensor.loaded is not tensor.wanted]:
        yield "fallbacks", f"{len(fallbacks)} tensors, whose rows do not fill the blocks of the type asked for"
    if settings.memory_limit:
        yield "memory limit", f"{size_text(settings.memory_limit)}; weights that do not fit are read from disk"
    for stage in description.stages:
        per_token, kv_type = stage.cache_bytes_per_token, settings.kv_type and settings.kv_type.value
        yield f"on {stage.device}", f"layers {stage.layers.start} to {stage.layers.stop - 1}"
        yield "  weights", size_text(stage.weight_bytes)
        yield (
            "  KV cache",
            f"{size_text(per_token)} a token in {kv_type}, taken as used; {size_text(per_token * context)} in all",
        )
