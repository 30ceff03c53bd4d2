"""From a source and options to a Model."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Unpack

from pronk.api.adapters import Adapters, no_adapters, open_adapters
from pronk.api.model import Model
from pronk.api.options import LoadOptions
from pronk.api.runners import make_runner, settings_from
from pronk.api.weights import prepare_decoder
from pronk.backends.common.checks import CANNOT_ADAPT
from pronk.backends.common.settings import Settings
from pronk.errors import OptionError, UnsupportedError
from pronk.jit.cores import usable_cores
from pronk.model.checkpoint import Checkpoint, open_checkpoint, open_tokenizer
from pronk.model.parts import Decoder
from pronk.model.runner import Runner
from pronk.text.chat import ChatTemplate
from pronk.text.tokenizer import Tokenizer


def load(source: str | Path, *, progress: bool | None = None, **options: Unpack[LoadOptions]) -> Model:
    """Load a model from a file, a folder, or a hub id with an optional ":file.gguf" or ":Q4_K_M".

    `LoadOptions` describes each option. A slow load shows a bar if stderr is a terminal, or as `progress` says.
    """
    for unknown in options.keys() - LoadOptions.__optional_keys__:
        raise OptionError(f"load has no option {unknown!r}", unknown)
    checkpoint = open_checkpoint(source, revision=options.get("revision"), tokenizer=options.get("tokenizer"))
    settings = settings_from(options, checkpoint.decoder)
    with ThreadPoolExecutor(1) as pool:  # weights are packed by native code, which leaves Python free for this
        text = pool.submit(_load_text, checkpoint, options)
        decoder = prepare_decoder(checkpoint, options, progress, options.get("anymoe"))
        runner, adapters = _load_runner(checkpoint, decoder, settings, options, progress)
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
        draft=_load_draft(options, tokenizer, runner, progress),
        adapters=adapters,
    )


def load_tokenizer(source: str | Path, *, revision: str | None = None) -> Tokenizer:
    """The tokenizer of any model, or of a vocabulary-only GGUF, tokenizer.bin, tokenizer.model or tokenizer.json."""
    return open_tokenizer(source, revision=revision)


def _load_runner(
    checkpoint: Checkpoint, decoder: Decoder, settings: Settings, options: LoadOptions, progress: bool | None
) -> tuple[Runner, Adapters]:
    adapters = open_adapters(checkpoint, decoder, options)  # first, so that a wrong one does not wait for the weights
    if adapters.xlora:
        from pronk.backends.common.xlora import XLoraRunner

        make = partial(make_runner, decoder, options=options, progress=progress)
        return XLoraRunner(adapters.xlora, decoder, settings, make), adapters
    runner = make_runner(decoder, settings, options, progress)
    if adapters and not runner.spec.adapts:
        raise UnsupportedError(CANNOT_ADAPT)
    return runner, adapters if runner.spec.adapts else no_adapters()


def _load_text(checkpoint: Checkpoint, options: LoadOptions) -> tuple[Tokenizer, ChatTemplate | None]:
    tokenizer = checkpoint.load_tokenizer()
    return tokenizer, ChatTemplate.resolve(tokenizer, options.get("template"))


def _load_draft(options: LoadOptions, tokenizer: Tokenizer, target: Runner, progress: bool | None) -> Runner | None:
    if not (source := options.get("draft")):
        return None
    checkpoint = open_checkpoint(source, tokenizer=options.get("tokenizer"))
    own = checkpoint.load_tokenizer()
    for token in range(min(own.vocab_size, tokenizer.vocab_size)):
        if token not in tokenizer.special_ids and own.token_bytes(token) != tokenizer.token_bytes(token):
            raise OptionError(f"{source} cannot draft for this model: their vocabularies differ at id {token}", "draft")
    shared: LoadOptions = {"threads": options.get("threads"), "device": options.get("device", "auto")}
    settings = Settings(context=min(target.spec.context, checkpoint.decoder.context), threads=shared["threads"])
    decoder = prepare_decoder(checkpoint, {"threads": shared["threads"], "quantize": options.get("quantize")}, progress)
    return make_runner(decoder, settings, shared, progress)
