"""From a source and options to a Model."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Unpack, cast

from pronk.api.adapters import Adapters, check_source, no_adapters, open_adapters
from pronk.api.budget import beside_draft, check_calibration, draft_settings, origin_of, within_limit
from pronk.api.model import Model
from pronk.api.onnx import is_onnx, load_onnx
from pronk.api.options import LoadOptions, check_options
from pronk.api.runners import make_runner, settings_from
from pronk.api.weights import checkpoint_of, prepare_decoder
from pronk.backends.common.checks import CANNOT_ADAPT
from pronk.backends.common.settings import Settings
from pronk.errors import OptionError, UnsupportedError
from pronk.jit.cores import usable_cores
from pronk.model.checkpoint import Checkpoint, open_checkpoint, open_tokenizer
from pronk.model.parts import Decoder
from pronk.model.runner import Runner
from pronk.text.chat import ChatTemplate
from pronk.text.tokenizer import Tokenizer

RunnerMaker = Callable[[Decoder, Settings, LoadOptions, bool | None], Runner]


def load(source: str | Path, *, progress: bool | None = None, **options: Unpack[LoadOptions]) -> Model:
    """Load a model from a file, a folder, or a hub id with an optional ":file.gguf" or ":Q4_K_M".

    `LoadOptions` describes each option. A slow load shows a bar if stderr is a terminal, or as `progress` says.
    """
    check_options(options)
    source = check_source(source, "source")
    options = cast(LoadOptions, {name: value for name, value in options.items() if value is not None})
    if is_onnx(source, options.get("revision")):
        return load_onnx(source, options)
    if options.get("providers"):
        raise OptionError("providers apply only to ONNX models; choose a device instead", "providers")
    return load_onto(make_runner, source, options, progress)


def load_onto(make: RunnerMaker, source: str | Path, options: LoadOptions, progress: bool | None) -> Model:
    """`load`, with the runner that `make` builds."""
    checkpoint = checkpoint_of(source, options)
    settings = replace(settings_from(options, checkpoint.decoder.context), origin=origin_of(checkpoint, options))
    check_calibration(checkpoint.decoder, options)
    with ThreadPoolExecutor(1) as pool:  # weights are packed by native code, which leaves Python free for this
        text = pool.submit(_load_text, checkpoint, options)
        decoder = prepare_decoder(checkpoint, options, progress, options.get("anymoe"))
        # First, so that a wrong adapter need not wait for the weights.
        adapters = open_adapters(checkpoint, decoder, options, settings.memory_limit)
        draft = _load_draft(options, text, settings.context or decoder.context, progress)
        if settings.memory_limit:
            text.result()  # its memory counts
        settings = beside_draft(settings, draft)
        runner = _with_adapters(adapters, settings, lambda chosen: make(decoder, chosen, options, progress))
        adapters.read = within_limit(adapters.read, runner, settings)
        tokenizer, template = text.result()
    return Model(
        runner,
        tokenizer,
        name=checkpoint.name,
        end_ids=checkpoint.end_ids if checkpoint.kind == "llama2c" else checkpoint.end_ids | tokenizer.end_ids,
        sampling=checkpoint.sampling,
        template=template,
        threads=settings.threads or usable_cores(),
        speculate=options.get("speculate", True),
        draft=draft,
        adapters=adapters if runner.spec.adapts or adapters.xlora else no_adapters(),
    )


def load_tokenizer(source: str | Path, *, revision: str | None = None) -> Tokenizer:
    """The tokenizer of any model, or of a vocabulary-only GGUF, tokenizer.bin, tokenizer.model or tokenizer.json."""
    check_options({"revision": revision})
    return open_tokenizer(check_source(source, "source"), revision=revision)


def _with_adapters(adapters: Adapters, settings: Settings, make: Callable[[Settings], Runner]) -> Runner:
    if adapters.xlora:
        from pronk.backends.common.xlora import XLoraRunner

        return XLoraRunner(adapters.xlora, settings, make)
    runner = make(settings)
    if adapters and not runner.spec.adapts:
        raise UnsupportedError(CANNOT_ADAPT)
    return runner


def _load_text(checkpoint: Checkpoint, options: LoadOptions) -> tuple[Tokenizer, ChatTemplate | None]:
    tokenizer = checkpoint.load_tokenizer()
    return tokenizer, ChatTemplate.resolve(tokenizer, options.get("template"))


def _load_draft(
    options: LoadOptions, text: Future[tuple[Tokenizer, ChatTemplate | None]], context: int, progress: bool | None
) -> Runner | None:
    if not (source := options.get("draft")):
        return None
    checkpoint = open_checkpoint(source, tokenizer=options.get("tokenizer"))
    own, tokenizer = checkpoint.load_tokenizer(), text.result()[0]
    for token in range(min(own.vocab_size, tokenizer.vocab_size)):
        if token not in tokenizer.special_ids and own.token_bytes(token) != tokenizer.token_bytes(token):
            raise OptionError(f"{source} cannot draft for this model: their vocabularies differ at id {token}", "draft")
    shared: LoadOptions = {"threads": options.get("threads"), "device": options.get("device", "auto")}
    decoder = prepare_decoder(checkpoint, {"threads": shared["threads"], "quantize": options.get("quantize")}, progress)
    settings = Settings(context=min(context, decoder.context), threads=shared["threads"])
    return make_runner(decoder, draft_settings(decoder, settings, options), shared, progress)
