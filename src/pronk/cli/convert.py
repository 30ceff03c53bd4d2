"""Write a model as one GGUF file or as an ONNX folder, with its tokenizer and chat template."""

import argparse
import sys
from pathlib import Path
from typing import Literal

from pronk.api.options import WeightOptions, check_options
from pronk.cli import flags
from pronk.errors import OptionError

_ONNX_WEIGHTS: dict[str, Literal["f32", "f16", "q8", "q4"]] = {
    **{"f32": "f32", "float32": "f32", "f16": "f16", "float16": "f16"},
    **{"q8": "q8", "q8_0": "q8", "8": "q8", "q4": "q4", "q4_0": "q4", "4": "q4"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("out", metavar="OUT", type=Path, help="the file, or for ONNX the new folder, to write")
    parser.add_argument(
        "--to",
        choices=["gguf", "onnx", "onnx-split"],
        default="gguf",
        help="default: gguf. For ONNX, --quantize is f32 (default), f16, q8_0 or q4_0",
    )
    flags.add_load_flags(parser, WeightOptions)


def run(args: argparse.Namespace) -> None:
    options = flags.load_options(args)
    check_options(options)
    if args.to == "gguf":
        _to_gguf(args.model, args.out, options)
    else:
        _to_onnx(args.model, args.out, options, split=args.to == "onnx-split")
    print(f"wrote {args.out}", file=sys.stderr)


def _to_gguf(source: str, out: Path, options: WeightOptions) -> None:
    from pronk.api.progress import slow_progress
    from pronk.api.weights import checkpoint_of, prepare_decoder
    from pronk.model.export import check_destination, write_gguf

    checkpoint = checkpoint_of(source, options)
    check_destination(checkpoint, out)  # a wrong one should not have to wait for the calibration
    decoder = prepare_decoder(checkpoint, options, None)
    with slow_progress("Writing", None) as report:
        ignored = write_gguf(checkpoint, decoder, out, progress=report, mix=options.get("quantize"))
    for setting in ignored:
        print(f"note: llama.cpp ignores {setting}, which pronk stores and applies", file=sys.stderr)


def _to_onnx(source: str, out: Path, options: WeightOptions, split: bool) -> None:
    from pronk.api.onnx import export_onnx
    from pronk.api.progress import slow_progress
    from pronk.api.weights import change_weights, checkpoint_of

    if not (weights := _ONNX_WEIGHTS.get((options.get("quantize") or "f32").lower())):
        raise OptionError("ONNX weights are all f32, f16, q8_0 or q4_0; choose one with --quantize")
    for name in ("topology", "imatrix", "calibration"):
        if options.get(name):
            raise OptionError(f"--{name} applies only to GGUF; ONNX weights are chosen by --quantize alone")
    checkpoint = checkpoint_of(source, options)
    decoder = change_weights(checkpoint, options, None)
    with slow_progress("Writing", None) as report:
        export_onnx(checkpoint, decoder, out, split=split, weights=weights, progress=report)
