"""The `pronk` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`, imported on use."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from pronk.errors import Error

COMMANDS = {
    "run": "answer or continue one prompt",
    "chat": "hold a conversation",
    "serve": "serve the OpenAI, Anthropic and editor APIs, and a chat page",
    "batch": "answer every line of a JSONL file, resuming if interrupted",
    "convert": "write a model as GGUF or ONNX, quantized or not",
    "inspect": "show a model's settings, tensors and memory needs",
    "tokenize": "turn text into token ids, or back",
    "perplexity": "measure a model's quality on a text",
    "bench": "measure a model's speed on this machine",
    "devices": "list the processors and GPUs that pronk can use",
    "moe": "train the gates of an AnyMoE",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pronk: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    args = parse(arguments)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # NumPy's idle threads would spin against ours at start-up
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that partial files are removed

    try:
        args.run(args)
        sys.stdout.flush()
    except Error as error:
        print("pronk:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        _finish_output()
    except (OSError, MemoryError) as error:  # such as a full disk
        _finish_output()
        print("pronk:", str(error) or "out of memory", file=sys.stderr)
        return 1
    return 0


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Exits after printing help, or a mistake. The result's `run` is the command's."""
    if not arguments or arguments[0] not in COMMANDS:
        _overview().parse_args(arguments or ["--help"])
    parser = parser_of(arguments[0])
    nests = any(action.nargs == argparse.PARSER for action in parser._actions)
    return parser.parse_args(arguments[1:]) if nests else parser.parse_intermixed_args(arguments[1:])


def parser_of(name: str) -> argparse.ArgumentParser:
    command = import_module(f"pronk.cli.{name}")
    parser = _Parser(prog=f"pronk {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    parser.set_defaults(run=command.run)
    return parser


def _finish_output() -> None:
    """Drop what cannot be written, or Python tries again at exit and complains."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("pronk", version("pronk"))
        parser.exit()


def _overview() -> argparse.ArgumentParser:
    parser = _Parser(prog="pronk", description="Run language models, fast, in Python.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
