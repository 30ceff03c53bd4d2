"""Apply the options that change a checkpoint's weights. All of it is lazy: nothing is read until it is packed."""

from pathlib import Path

from pronk.api.adapters import check_source, weighted
from pronk.api.options import WeightOptions
from pronk.api.quantizing import apply_quantization
from pronk.model.checkpoint import Checkpoint, open_checkpoint
from pronk.model.parts import Decoder


def checkpoint_of(source: str | Path, options: WeightOptions) -> Checkpoint:
    return open_checkpoint(source, revision=options.get("revision"), tokenizer=options.get("tokenizer"))


def prepare_decoder(
    checkpoint: Checkpoint, options: WeightOptions, progress: bool | None, anymoe: str | Path | None = None
) -> Decoder:
    return apply_quantization(change_weights(checkpoint, options, anymoe), checkpoint, options, progress)


def change_weights(checkpoint: Checkpoint, options: WeightOptions, anymoe: str | Path | None) -> Decoder:
    """All that comes before quantizing."""
    decoder, threads = checkpoint.decoder, options.get("threads")
    if merged := weighted(options.get("merge"), "merge"):
        from pronk.model.adapters.merge import merge
        from pronk.model.adapters.read import read_updates

        decoder = merge(decoder, [(read_updates(source, checkpoint), weight) for source, weight in merged], threads)
    if anymoe is not None:
        from pronk.model.adapters.anymoe import build_mixture
        from pronk.model.adapters.anymoe_config import read_config

        decoder = build_mixture(checkpoint, decoder, read_config(check_source(anymoe, "anymoe")), threads)
    return decoder
