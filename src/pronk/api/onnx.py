"""ONNX models: recognise, load, describe and export. The ONNX libraries are an extra, imported only here on use."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pronk.api.options import LoadOptions
from pronk.api.runners import settings_from
from pronk.backends.onnx.facts import Facts, read_facts
from pronk.backends.onnx.layout import Layout, find_layout, holds_onnx
from pronk.errors import OptionError, UnsupportedError
from pronk.formats.paths import local_path
from pronk.formats.sources import folder_name, parse_hub_id
from pronk.jit.cores import usable_cores
from pronk.model.checkpoint import Checkpoint, check_tokenizer, open_tokenizer
from pronk.model.parts import Decoder
from pronk.model.runner import Runner
from pronk.quant.formats import F16, F32, Q4_0, Q8_0

if TYPE_CHECKING:
    from pronk.api.model import Model
    from pronk.text.chat import ChatTemplate
    from pronk.text.tokenizer import Tokenizer

_HONOURED = ("revision", "tokenizer", "threads", "context", "template", "speculate", "memory_limit", "providers")
_FORMATS = {"f32": F32, "f16": F16, "q8": Q8_0, "q4": Q4_0}


def is_onnx(source: str | Path, revision: str | None = None) -> bool:
    """Whether it is an ONNX file, or a folder or hub repository with no other weights that pronk reads."""
    return holds_onnx(source, revision)


def load_onnx(source: str | Path, options: LoadOptions) -> Model:
    from pronk.api.model import Model

    check_onnx_options(options)
    layout = find_layout(source, options.get("revision"))
    facts = read_facts(layout)
    other = options.get("tokenizer")
    text = cache(lambda: _load_text(layout, facts, options))
    if layout.is_split or other or options.get("template"):
        text()  # first, so that a mistyped name need not wait for the weights, nor its peak memory add to a pool's
    runner = make_onnx_runner(layout, facts, options, meanwhile=text)
    tokenizer, template = text()
    vocab_size = runner.spec.vocab_size
    check_tokenizer(tokenizer, vocab_size, other or layout.home, own=not other)
    return Model(
        runner,
        tokenizer,
        name=str(source) if parse_hub_id(source) else folder_name(layout.home),
        end_ids=facts.end_ids(vocab_size) | tokenizer.end_ids,
        sampling=facts.sampling,
        template=template,
        threads=1,  # of the sampler, whose others would spin against ONNX Runtime's
        speculate=options.get("speculate", True),
        draft=None,
    )


def _load_text(layout: Layout, facts: Facts, options: LoadOptions) -> tuple[Tokenizer, ChatTemplate | None]:
    from pronk.text import load
    from pronk.text.chat import ChatTemplate

    tokenizer = open_tokenizer(other) if (other := options.get("tokenizer")) else load.from_folder(layout.home)
    alpaca = "alpaca" if facts.has_llama_onnx_defaults and not tokenizer.chat_templates else None
    return tokenizer, ChatTemplate.resolve(tokenizer, options.get("template") or alpaca)


def make_onnx_runner(
    layout: Layout, facts: Facts, options: LoadOptions, meanwhile: Callable[[], object] = lambda: None
) -> Runner:
    _require("onnx", "onnxruntime")
    from pronk.backends.onnx.session import Runtime, choose_providers
    from pronk.backends.onnx.split import SplitRunner
    from pronk.backends.onnx.whole import WholeRunner

    settings = settings_from(options, facts.stated_context)
    context, memory_limit = settings.context or facts.context, settings.memory_limit
    runtime = Runtime(choose_providers(options.get("providers")), options.get("threads") or usable_cores())
    if layout.is_split:
        return SplitRunner(layout, facts, runtime, context, memory_limit)
    if memory_limit is not None:
        cause = "memory_limit needs an ONNX model that is split by layer; make one with `pronk convert --to onnx-split`"
        raise OptionError(cause, "memory_limit")
    return WholeRunner(layout, facts, runtime, context, meanwhile)


def describe_onnx(source: str | Path, revision: str | None = None) -> dict[str, str]:
    """What `pronk inspect` shows. No weights are read."""
    _require("onnx", "onnxruntime")
    from pronk.backends.onnx.outline import attribute_of
    from pronk.backends.onnx.split import Parts
    from pronk.backends.onnx.whole import Interface

    layout = find_layout(source, revision)
    facts = read_facts(layout)
    graphs = Parts(layout, facts) if layout.is_split else Interface(layout, facts)
    past, models = graphs.empty_past, [outline.model for outline in graphs.outlines]
    files = {path for outline in graphs.outlines for path in (outline.path, *outline.data_files)}
    nodes = [node for model in models for node in model.graph.node]
    bits = {f"{attribute_of(node, 'bits') or 4}-bit" for node in nodes if node.op_type == "MatMulNBits"}
    weights = [weight for outline in graphs.outlines for weight in outline.weights.values()]
    largest = max(weights, key=lambda weight: weight.n_bytes, default=None)
    described = {
        "format": "ONNX, split by layer" if layout.is_split else f"ONNX, {' and '.join(p.name for p in layout.graphs)}",
        "producer": models[0].producer_name,
        "architecture": facts.architecture,
        "layers": graphs.n_layers,
        "KV heads": f"{past.shape[-3]} of {past.shape[-1]}, {past.dtype}",
        "vocabulary": f"{graphs.vocab_size:,}",
        "context": f"{facts.context:,}",
        "weights": ", ".join(sorted(bits)) or (largest and largest.dtype.name),
        "size": f"{sum(path.stat().st_size for path in files) / 1e6:,.1f} MB",
        "non-standard operators": ", ".join(sorted({n.op_type for n in nodes if n.domain not in ("", "ai.onnx")})),
    }
    return {name: str(value) for name, value in described.items() if value}


def export_onnx(
    checkpoint: Checkpoint,
    decoder: Decoder,
    out: Path,
    *,
    split: bool,
    weights: Literal["f32", "f16", "q8", "q4"],
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Write the new folder `out`: the graphs of `decoder`, with the checkpoint's tokenizer and config beside them."""
    if weights not in _FORMATS:
        raise OptionError(f"ONNX weights must be f32, f16, q8 or q4, not {weights!r}", "weights")
    _require("onnx")
    from pronk.backends.onnx.export import write_onnx

    write_onnx(checkpoint, decoder, local_path(out), _FORMATS[weights], split, progress)


def _require(*modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise UnsupportedError(f'ONNX needs the {module} package: in a clone of pronk, run pip install ".[onnx]"')


def check_onnx_options(options: LoadOptions) -> None:
    for name, value in options.items():
        if name == "device" and value not in (None, "auto", "cpu"):
            raise OptionError(f"device {value!r} does not apply to an ONNX model; choose providers instead", name)
        if name not in (*_HONOURED, "device") and value not in (None, False, {}, [], ()):
            raise OptionError(f"{name} does not apply to an ONNX model, whose graph pronk cannot change", name)
