"""Flags that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args, get_origin

from pronk.api.options import LoadOptions
from pronk.errors import OptionError

if TYPE_CHECKING:
    from pronk.engine.constraints import Constraint
    from pronk.engine.request import Options

MODEL_HELP = "a file, a folder, or a hub id with an optional :file.gguf or :Q4_K_M"

_SAMPLING = (
    "max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "seed", "stop", "ignore_eos",
)  # fmt: skip


def add_load_flags(parser: argparse.ArgumentParser, options: type = LoadOptions, without: tuple[str, ...] = ()) -> None:
    """A flag for each of the options that a TypedDict declares."""
    group = parser.add_argument_group("loading")
    for name, annotation in options.__annotations__.items():
        if name in without:
            continue
        kind, flag = get_args(annotation)
        kinds = {get_origin(each) or each for each in (kind, *(get_args(kind) if _is_union(kind) else ()))}
        how: dict[str, Any] = {"metavar": flag.metavar}
        if kinds <= {bool, type(None), type(int | str)}:
            how = {"action": argparse.BooleanOptionalAction}
        elif any(isinstance(each, type) and issubclass(dict, each) for each in kinds):
            how["action"] = _Pairs
        elif Sequence in kinds:
            how["action"] = "append"
        elif str not in kinds:
            how["type"] = int if int in kinds else float
        names = ("--" + name.replace("_", "-"), *flag.aliases)
        group.add_argument(*names, dest=name, default=None, help=flag.help.replace("%", "%%"), **how)
        if name == "memory_limit":
            in_gib = "the same, as a number of GiB"
            group.add_argument("--poolsize", dest=name, type="{}GiB".format, metavar="GIB", help=in_gib)


def _is_union(kind: object) -> bool:
    return isinstance(kind, type(int | str))


class _Pairs(argparse.Action):
    """Collects NAME=VALUE. A bare value is named after its last part."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, pair: Any, _: object = None) -> None:
        name, value = pair.split("=", 1) if "=" in pair else (Path(pair).name.removesuffix(".gguf"), pair)
        pairs = getattr(args, self.dest) or {}
        if name in pairs:
            parser.error(f"the name {name!r} is given twice")
        setattr(args, self.dest, pairs | {name: value})


def load_options(args: argparse.Namespace) -> LoadOptions:
    return cast(LoadOptions, _given(args, tuple(LoadOptions.__annotations__)))


def add_generation_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling (by default, as the model's own files say)")
    group.add_argument("--max-tokens", type=int, metavar="N", help="the most new tokens")
    group.add_argument("-t", "--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    group.add_argument("--top-k", "--topk", type=int, metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    group.add_argument(
        "-p", "--top-p", "--topp", type=float, metavar="P", help="keep this much probability; 0 or 1: all"
    )
    group.add_argument("--min-p", type=float, metavar="P", help="keep tokens at least P times as likely as the best")
    for name in ("repetition", "presence", "frequency"):
        group.add_argument(f"--{name}-penalty", type=float, metavar="X")
    group.add_argument("-s", "--seed", type=int, metavar="N", help="makes sampling repeatable; 0 picks one at random")
    group.add_argument("--stop", action="append", metavar="TEXT", help="end just before this text; repeatable")
    group.add_argument("--ignore-eos", action="store_true", default=None, help="go on past the end of the reply")
    constraints = parser.add_argument_group("structured output").add_mutually_exclusive_group()
    constraints.add_argument("--regex", metavar="PATTERN", help="the output matches this")
    constraints.add_argument("--json-schema", metavar="FILE", help="the output obeys this schema: a file, or JSON")
    constraints.add_argument("--grammar", metavar="FILE", help="the output obeys this Lark, GBNF or yacc grammar")


def generation_options(args: argparse.Namespace) -> Options:
    options = _given(args, _SAMPLING)
    # These two zeros mean what they do in llama2.c.
    if options.get("top_p") == 0:
        options["top_p"] = 1.0
    if options.get("seed") == 0:
        del options["seed"]
    if args.adapters:
        options["adapter"] = dict.fromkeys(args.adapters, 1.0)
    if constraint := _constraint(args):
        options["constraint"] = constraint
    return cast("Options", options)


def _constraint(args: argparse.Namespace) -> Constraint | None:
    from pronk.engine.constraints import Grammar, JsonSchema, Regex

    if args.regex is not None:
        return Regex(args.regex)
    if (schema := args.json_schema) is not None:
        return JsonSchema(schema) if schema.lstrip().startswith("{") else JsonSchema.from_file(schema)
    return None if args.grammar is None else Grammar.from_file(args.grammar)


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def one_of(**given: object) -> None:
    """Refuse flags that exclude each other."""
    if len(names := [name for name, value in given.items() if value is not None]) > 1:
        raise OptionError(f"give only one of {' and '.join(names)}")
