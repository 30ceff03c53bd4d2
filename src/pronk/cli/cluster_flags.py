"""The flags that put a command's model on a Ray cluster."""

from __future__ import annotations

import argparse
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from pronk.cli.flags import positive
from pronk.errors import OptionError

if TYPE_CHECKING:
    from pronk.api.model import Model
    from pronk.api.options import LoadOptions


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("cluster (loading flags then hold for each worker)").add_argument
    add("--ray", nargs="?", const="local", metavar="ADDRESS", help="join Ray at HOST:PORT or auto, or start it locally")
    add("--replicas", type=positive, metavar="N", help="copies of the model that share the requests (default: 1)")
    add("--stages", type=positive, metavar="N", help="workers that share each copy's layers (default: 1)")
    add("--stall-seconds", type=positive, metavar="N", help="restart a replica that hangs this long (default: 120)")


def open_model(source: str, args: argparse.Namespace, options: LoadOptions) -> AbstractContextManager[Model]:
    given = {name: value for name in ("replicas", "stages", "stall_seconds") if (value := getattr(args, name))}
    if args.ray is not None:
        from pronk.cluster import load_cluster

        return load_cluster(source, address=args.ray, **given, **options)
    if given:
        raise OptionError("--replicas, --stages and --stall-seconds need --ray")
    from pronk.api.load import load

    return load(source, **options)
