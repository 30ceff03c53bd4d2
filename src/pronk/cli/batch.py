"""Answer every line of a JSONL file. If it is interrupted, the same command carries on where it stopped.

A line is in OpenAI's batch format, or is {"prompt": ...} or {"messages": ...}. The sampling and structured-output flags
hold for the lines that do not say otherwise.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pronk.cli import flags
from pronk.cli.cluster_flags import add_cluster_flags, open_model
from pronk.cli.terminal import notice

if TYPE_CHECKING:
    from pronk.server.batch import Batch

# A job may resume with other values of these. Any other load option makes it another job.
_RESOURCES = {"threads", "device", "device_layers", "providers", "cache_tokens", "memory_limit", "speculate", "draft"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("input", metavar="IN", help="the requests, one on each line")
    parser.add_argument("output", metavar="OUT", help="where the results are appended, as they finish")
    flags.add_generation_flags(parser)
    flags.add_load_flags(parser)
    add_cluster_flags(parser)


def run(args: argparse.Namespace) -> None:
    from pronk.api.progress import slow_progress
    from pronk.engine.request import Request
    from pronk.server.batch import WIDTH, Batch

    options, loading = flags.generation_options(args), flags.load_options(args)
    job = {"model": args.model} | {name: loading.get(name) for name in sorted(loading.keys() - _RESOURCES)}
    with Batch(args.input, args.output, job=_identity(job), defaults=_as_fields(options), files=_paths(job)) as batch:
        if batch.rows.count == batch.total:
            notice(f"{args.output} is complete: {_counts(batch)}")
            return
        with open_model(args.model, args, loading) as model:
            model.submit(Request([0], options)).cancel()  # or a bad flag would fail every line
            started = time.perf_counter()
            try:
                with slow_progress("Answering", None, unit="line") as report:
                    batch.run(model, width=WIDTH * (args.replicas or 1), progress=report)
            finally:
                _report(batch, time.perf_counter() - started)


def _identity(value: object) -> str:
    """The same however a path was spelled, and in whatever order the flags came."""
    if isinstance(value, Mapping):
        return repr(sorted((name, _identity(each)) for name, each in value.items()))
    return str(Path(value).resolve() if isinstance(value, str) and Path(value).exists() else value)


def _paths(value: object) -> Iterator[Path]:
    """Every text in `value`, as a path. Those that name no file count for nothing."""
    if isinstance(value, str):
        yield Path(value)
    elif isinstance(value, Mapping):
        yield from _paths([each for _, each in sorted(value.items())])
    elif isinstance(value, list):
        for each in value:
            yield from _paths(each)


def _as_fields(options: Mapping[str, object]) -> dict[str, object]:
    """Options, as a request's body would give them."""
    from pronk.engine.constraints import Grammar, JsonSchema, Regex

    fields = dict(options)
    match fields.pop("constraint", None):
        case Regex(pattern=pattern):
            fields["grammar"] = {"type": "regex", "value": pattern}
        case JsonSchema(text=text):
            fields["grammar"] = {"type": "json_schema", "value": text}
        case Grammar(text=text, syntax=syntax):
            fields["grammar"] = {"type": syntax, "value": text}
    return fields


def _counts(batch: Batch) -> str:
    return f"{batch.rows.count:,} of {batch.total:,} rows, {batch.rows.n_failed:,} of them errors"


def _report(batch: Batch, seconds: float) -> None:
    n_new = batch.rows.count - batch.n_resumed
    parts = [_counts(batch), f"{n_new:,} new in {seconds:,.1f} s ({n_new / seconds:,.1f} a second)"]
    if batch.rows.count < batch.total:
        parts.append("the same command carries on from here")
    notice("; ".join(parts))
    if batch.rows.last_failure:
        notice(f"the last error was on {batch.rows.last_failure}")
