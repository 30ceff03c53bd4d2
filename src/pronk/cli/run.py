"""Answer or continue one prompt. The text goes to stdout; progress and speed go to stderr."""

from __future__ import annotations

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pronk.cli import flags
from pronk.cli.cluster_flags import add_cluster_flags, open_model
from pronk.cli.terminal import is_piped, is_typed, notice, write
from pronk.errors import OptionError
from pronk.formats.text_file import read_text

if TYPE_CHECKING:
    from pronk.api.model import Model
    from pronk.engine.request import Options, Request
    from pronk.engine.results import Completion

LLAMA2C_STEPS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("text", metavar="PROMPT", nargs="?", help="by default, whatever is piped in")
    parser.add_argument("-i", "--prompt", metavar="PROMPT", help="the prompt, as a flag")
    parser.add_argument("-f", "--file", metavar="FILE", help="text that comes before any PROMPT; - is stdin")
    parser.add_argument(
        "-m",
        "--mode",
        choices=["generate", "chat"],
        help="continue raw text, or converse (default: answer once by the chat template, if there is one)",
    )
    parser.add_argument("-y", "--system-prompt", "--system", metavar="TEXT")
    parser.add_argument("--suffix", metavar="TEXT", help="fill in the middle, between the prompt and this")
    parser.add_argument("--no-echo", action="store_true", help="do not repeat the prompt when continuing it")
    parser.add_argument(
        "-n",
        "--steps",
        "--max",
        type=int,
        metavar="N",
        help="the most tokens with the prompt's; 0 is the whole context (default: 256 for llama2.c checkpoints)",
    )
    flags.add_generation_flags(parser)
    flags.add_load_flags(parser)
    add_cluster_flags(parser)


def run(args: argparse.Namespace) -> None:
    started = time.perf_counter()
    flags.one_of(**{"PROMPT": args.text, "--prompt": args.prompt})
    flags.one_of(**{"--steps": args.steps, "--max-tokens": args.max_tokens})
    flags.one_of(**{"--suffix": args.suffix, "--mode": args.mode})
    prompt = _read_prompt(args)
    if args.mode == "chat":
        from pronk.cli import chat

        chat.converse(args, first_message=prompt)
        return

    options = flags.generation_options(args)
    with open_model(args.model, args, flags.load_options(args)) as model:
        load_seconds = time.perf_counter() - started
        request, echo = _request(model, prompt, args, options)
        with model.submit(request) as handle:
            write(echo, sys.stdout)
            for delta in handle:
                write(delta.text, sys.stdout)
            print(flush=True)
            _report(handle.results()[0], load_seconds, model.longest_sequence)
    if args.file is None and is_piped():
        notice("standard input was not read; -f - puts it before the prompt")


def _read_prompt(args: argparse.Namespace) -> str:
    """A file's text comes before the prompt."""
    text, files = args.prompt if args.text is None else args.text, [] if args.file is None else [args.file]
    if text == "-" or (text is None and not files and args.mode != "chat" and sys.stdin and not is_typed()):
        text, files = None, [*files, "-"]
    parts = [read_text(file).removesuffix("\n") for file in dict.fromkeys(files)]  # editors and `echo` end with one
    return "\n\n".join(parts if text is None else [*parts, text])


def _request(model: Model, text: str, args: argparse.Namespace, options: Options) -> tuple[Request, str]:
    """The request, and what to print before its answer."""
    from pronk.api.chat import ChatOptions, Turn
    from pronk.api.infill import infill_request
    from pronk.api.jobs import encode_prompt
    from pronk.engine.request import Request

    echo, steps = "", args.steps
    if model.template and args.mode is None and args.suffix is None:
        if not text:
            raise OptionError("there is no prompt: give one, pipe one in, or use pronk chat")
        system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt is not None else []
        messages = [*system, {"role": "user", "content": text}]
        request = Turn(model.template, messages, cast(ChatOptions, options), model.context).request
    elif args.system_prompt is not None:
        raise OptionError("a system prompt needs a chat template: use --template, or -m chat")
    elif args.suffix is not None:
        request = infill_request(model.tokenizer, model.longest_sequence, text, args.suffix, options)
    else:
        request = Request(encode_prompt(model.tokenizer, text, model.context), options)
        echo = "" if args.no_echo or "constraint" in options else text
        if steps is None and args.max_tokens is None and is_llama2c(args.model):
            steps = max(LLAMA2C_STEPS, len(request.prompt))
    if steps is None:
        return request, echo
    if 0 < steps < len(request.prompt):
        raise OptionError(
            f"--steps {steps} counts the prompt, which has {len(request.prompt)} tokens; try --max-tokens"
        )
    max_tokens = max(0, (steps if steps > 0 else model.context) + 1 - len(request.prompt))
    return replace(request, options=request.options | {"max_tokens": max_tokens}), echo


def is_llama2c(source: str) -> bool:
    from pronk.formats.sources import identify

    return identify(Path(source)) == "llama2c" if Path(source).is_file() else source.endswith(".bin")


def _report(result: Completion, load_seconds: float, context: int) -> None:
    n_new, timings = len(result.tokens), result.timings
    parts = [f"loaded in {load_seconds:.2f} s"]
    if result.n_prompt_tokens > 1 and timings.prompt_seconds > 0:
        parts.append(
            f"{result.n_prompt_tokens} prompt tokens at {result.n_prompt_tokens / timings.prompt_seconds:,.0f} tok/s"
        )
    if n_new > 1 and timings.generate_seconds > 1e-3:  # a forced reply comes all at once
        parts.append(f"{n_new} tokens at {(n_new - 1) / timings.generate_seconds:,.1f} tok/s")
    if result.finish_reason == "length":
        is_full = result.n_prompt_tokens + n_new >= context
        parts.append(f"cut off by {f'the context of {context:,} tokens' if is_full else 'the token limit'}")
    notice("; ".join(parts))
