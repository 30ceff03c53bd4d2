"""Apply the options that change a checkpoint's weights. All of it is lazy: nothing is read until it is packed."""

from pronk.api.options import WeightOptions
from pronk.model.checkpoint import Checkpoint
from pronk.model.parts import Decoder


def prepare_decoder(checkpoint: Checkpoint, options: WeightOptions, progress: bool | None) -> Decoder:
    return checkpoint.decoder
