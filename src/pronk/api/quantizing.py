"""The options that choose weight formats."""

from pathlib import Path

from pronk.api.options import WeightOptions
from pronk.errors import NumericError, OptionError
from pronk.formats.text_file import read_text
from pronk.model.checkpoint import Checkpoint
from pronk.model.mixes import find_mix
from pronk.model.parts import Decoder, Linear
from pronk.model.quantize import Choice, Importance, choose_formats, load_importance, quantize
from pronk.model.topology import Topology, read_topology

CALIBRATION_LENGTH = 512
_MOST_CALIBRATION_TOKENS = 1 << 16


def apply_quantization(
    decoder: Decoder, checkpoint: Checkpoint, options: WeightOptions, progress: bool | None
) -> Decoder:
    to, topology = options.get("quantize"), topology_of(options)
    imatrix, calibration = options.get("imatrix"), options.get("calibration")
    if to is not None:
        find_mix(to)  # a wrong name should not have to wait for the calibration
    if imatrix and calibration:
        raise OptionError("give either imatrix or calibration, not both")
    if (imatrix or calibration) and not (to or topology):
        raise OptionError("an importance matrix only guides quantizing; say what to with quantize or topology")
    importance = None
    if imatrix:
        importance = load_importance(imatrix, decoder)
    elif calibration:
        importance = _calibrate(decoder, checkpoint, calibration, progress)
    return quantize(decoder, to=to, topology=topology, importance=importance, threads=options.get("threads"))


def planned_formats(decoder: Decoder, options: WeightOptions) -> dict[Linear, Choice]:
    """What `apply_quantization` would choose, without reading a weight."""
    guided = bool(options.get("imatrix") or options.get("calibration"))
    return choose_formats(decoder, to=options.get("quantize"), topology=topology_of(options), has_importance=guided)


def topology_of(options: WeightOptions) -> Topology | None:
    path = options.get("topology")
    return read_topology(path) if path else None


def _calibrate(decoder: Decoder, checkpoint: Checkpoint, path: str | Path, progress: bool | None) -> Importance:
    import numpy as np
    from tqdm import tqdm

    from pronk.backends.reference.importance import measure_importance

    tokenizer, length = checkpoint.load_tokenizer(), min(CALIBRATION_LENGTH, decoder.context)
    tokens = tokenizer.encode(read_text(path), special=False)
    if not tokens:
        raise OptionError(f"{path}: there is no text to calibrate on", "calibration")
    start = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    step = length - len(start)
    firsts = range(0, len(tokens), step)
    spread = firsts[:: -(-len(firsts) * length // _MOST_CALIBRATION_TOKENS)]  # a long text is sampled evenly
    texts = [start + tokens[first : first + step] for first in spread]
    hide = None if progress is None else not progress
    n_passes = len(texts) * len(decoder.layers)
    with tqdm(desc="Calibrating", total=n_passes, leave=False, disable=hide) as bar, np.errstate(all="ignore"):
        importance = measure_importance(decoder, texts, bar.update)
    for (role, layer, _), sums in importance.items():
        if not np.isfinite(sums).all():
            raise NumericError(
                f"calibration met NaN or infinity before {role} of layer {layer}; the weights are damaged"
            )
    return importance
