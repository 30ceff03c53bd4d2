"""Serve the OpenAI, Anthropic and editor APIs, and a chat page."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

from pronk.cli.cluster_flags import add_cluster_flags, open_model
from pronk.cli.flags import MODEL_HELP, add_load_flags, load_options, positive
from pronk.server.config import ServerConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    group, usual = parser.add_argument_group("serving"), ServerConfig()
    add = group.add_argument
    add("--host", default=usual.host, help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=usual.port, metavar="N", help="0 takes any free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send (default: $PRONK_API_KEY)")
    add("--no-auth", action="store_true", help="let other machines in without a key")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a further name of this server; repeatable")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a site whose pages may call it; repeatable")
    add("--alias", action="append", default=[], metavar="NAME", help="another name for the first model, like 'gpt-*'")
    add("--adapter-dir", type=Path, metavar="FOLDER", help="let clients load and unload the adapters in this folder")
    for flag, default, meaning in (
        ("--max-queue", usual.max_queue, "sequences running or waiting"),
        ("--drain-seconds", usual.drain_seconds, "how long requests may go on after SIGTERM"),
    ):
        add(flag, type=positive, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add_load_flags(parser)
    add_cluster_flags(parser)


def run(args: argparse.Namespace) -> None:
    config = ServerConfig(
        host=args.host,
        port=args.port,
        api_key=os.environ.get("PRONK_API_KEY") or None if args.api_key is None else args.api_key,
        no_auth=args.no_auth,
        allowed_hosts=args.allow_host,
        allowed_origins=[origin.lower().rstrip("/") for origin in args.allow_origin],
        aliases=args.alias,
        adapter_dir=args.adapter_dir,
        max_queue=args.max_queue,
        drain_seconds=args.drain_seconds,
    )
    from pronk.server.run import listen, serve

    with listen(config) as listener, ExitStack() as stack:
        options, models = load_options(args), []
        for source in args.models:
            models.append(stack.enter_context(open_model(source, args, options)))
            options.pop("adapters", None)  # they are the first model's
        serve(models, config, listener)
