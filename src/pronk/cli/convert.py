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
    from pronk.api.progress import slow_progress
    from pronk.api.weights import prepare_decoder
    from pronk.model.checkpoint import open_checkpoint

    options = flags.load_options(args)
    check_options(options)
    if args.to != "gguf":
        weights = _ONNX_WEIGHTS.get((options.pop("quantize", None) or "f32").lower())
        if not weights or options.get("topology"):
            raise OptionError("ONNX weights are all f32, f16, q8_0 or q4_0; choose one with --quantize")
    checkpoint = open_checkpoint(args.model, revision=args.revision, tokenizer=args.tokenizer)
    decoder = prepare_decoder(checkpoint, options, None)
    with slow_progress("Writing", None) as report:
        if args.to == "gguf":
            from pronk.model.export import write_gguf

            for setting in write_gguf(checkpoint, decoder, args.out, progress=report, mix=args.quantize):
                print(f"note: llama.cpp ignores {setting}, which pronk stores and applies", file=sys.stderr)
        else:
            from pronk.api.onnx import export_onnx

            assert weights
            export_onnx(checkpoint, decoder, args.out, split=args.to == "onnx-split", weights=weights, progress=report)
    print(f"wrote {args.out}", file=sys.stderr)
