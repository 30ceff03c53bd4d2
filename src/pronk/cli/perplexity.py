"""Measure perplexity on a text by llama.cpp's method, and with --base, how far the model strays from another."""

import argparse

from pronk.cli import flags
from pronk.formats.text_file import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("text", metavar="TEXT", help="a text file, or - for stdin")
    parser.add_argument("--base", metavar="MODEL", help="also report KL divergence from this, at its own precision")
    parser.add_argument("--length", type=flags.positive, default=512, metavar="N", help="tokens in a chunk (512)")
    parser.add_argument("--chunks", type=flags.positive, metavar="N", help="stop after this many chunks")
    flags.add_load_flags(parser)


def run(args: argparse.Namespace) -> None:
    from pronk.api.load import load
    from pronk.api.perplexity import measure_quality
    from pronk.api.progress import slow_progress

    text = read_text(args.text).removesuffix("\n")  # as llama.cpp reads it
    model = load(args.model, **flags.load_options(args))
    base = args.base and load(args.base, tokenizer=args.tokenizer, threads=args.threads)
    with slow_progress("Scoring", None, unit="chunk") as report:
        quality = measure_quality(model, text, base=base, length=args.length, chunks=args.chunks, progress=report)
    rows = {
        "perplexity": (quality.perplexity, ".4f"),
        "base perplexity": (quality.base_perplexity, ".4f"),
        "KL divergence": (quality.divergence, ".6f"),
        "same top token": (quality.agreement, ".2%"),
    }
    print(f"{'tokens scored':16}{quality.n_tokens:,}")
    for name, (estimate, style) in rows.items():
        if estimate:
            print(f"{name:16}{estimate.mean:{style}} +/- {estimate.error:{style}}")
