"""Work with an AnyMoE: a base model whose chosen layers pick among the feed-forwards of several fine-tunes."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, cast

from pronk.api.options import WeightOptions
from pronk.cli import flags

if TYPE_CHECKING:
    from pronk.api.moe import GateReport

_CURVE_POINTS, _CURVE_WIDTH = 10, 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = "train the gates on the config's prompts, and save them as gate.safetensors"
    train = parser.add_subparsers(metavar="ACTION", required=True).add_parser(
        "train", help=summary, description=summary
    )
    train.add_argument("config", metavar="CONFIG", help="a TOML file, as mistral.rs writes them")
    train.add_argument("--model", metavar="MODEL", help="the base, in place of the config's: " + flags.MODEL_HELP)
    train.add_argument(
        "--held-out",
        type=float,
        default=0.2,
        metavar="SHARE",
        help="of the prompts, to measure accuracy (default: 0.2)",
    )
    flags.add_load_flags(train, WeightOptions)


def run(args: argparse.Namespace) -> None:
    from pronk.api.moe import train_moe

    options = cast(WeightOptions, flags.load_options(args))
    _print(train_moe(args.config, model=args.model, held_out=args.held_out, **options))


def _print(report: GateReport) -> None:
    losses = report.losses.mean(1).tolist()
    print(f"Trained {len(report.layers)} gates on {report.n_trained} prompts.\n\nepoch    loss")
    for epoch in sorted({n * (len(losses) - 1) // (_CURVE_POINTS - 1) for n in range(_CURVE_POINTS)}):
        bar = "#" * round(_CURVE_WIDTH * losses[epoch] / (max(losses) or 1))
        print(f"{epoch + 1:5} {losses[epoch]:7.4f} {bar}".rstrip())
    if report.accuracy is None:
        print("\nNo prompts were held out, so accuracy was not measured.")
    else:
        worst = int(report.accuracy.argmin())
        print(
            f"\nAccuracy on {report.n_held_out} held-out prompts: {report.accuracy.mean():.1%} over all gates;"
            f" the worst, in layer {report.layers[worst]}, has {report.accuracy[worst]:.1%}."
        )
    print(f"Wrote {report.path}")
