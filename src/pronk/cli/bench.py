"""Time loading, a prompt and generation. Give --device several times, or a list, to compare devices."""

from __future__ import annotations

import argparse
import random
import statistics
import time
from typing import TYPE_CHECKING

from pronk.cli import flags
from pronk.cli.tables import print_table
from pronk.errors import ContextError

if TYPE_CHECKING:
    from pronk.api.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--device", action="append", dest="devices", metavar="NAME", help="such as cpu,webgpu")
    parser.add_argument("--prompt-tokens", type=flags.positive, metavar="N", help="default: 512, or half the context")
    parser.add_argument("--new-tokens", type=flags.positive, metavar="N", help="default: 64")
    parser.add_argument("--rounds", type=flags.positive, default=3, metavar="N", help="report the median of N (3)")
    flags.add_load_flags(parser, without=("device", "speculate", "draft"))


def run(args: argparse.Namespace) -> None:
    from pronk.api.load import load

    rows = [("DEVICE", "LOAD s", "PROMPT tok/s", "GENERATE tok/s", "QUEUE ms/tok", "COMPUTE ms/tok")]
    for device in ",".join(args.devices or ["auto"]).split(","):
        began = time.perf_counter()
        with load(args.model, **flags.load_options(args) | {"device": device, "speculate": False}) as model:
            load_seconds = time.perf_counter() - began
            n_prompt = args.prompt_tokens or max(1, min(512, model.context // 2))
            n_new = args.new_tokens or max(1, min(64, model.context - n_prompt))
            if n_prompt + n_new > model.context:
                raise ContextError(f"{n_prompt} + {n_new} tokens do not fit the context of {model.context}")
            _round(model, n_prompt, 2)  # programs are built and memory is touched
            rounds = [_round(model, n_prompt, n_new) for _ in range(args.rounds)]
        prompt, generate, queue, compute = map(statistics.median, zip(*rounds, strict=True))
        rates = f"{load_seconds:.2f}", f"{prompt:,.1f}", f"{generate:,.1f}"
        rows.append((device, *rates, f"{queue * 1e3:.3f}", f"{compute * 1e3:.3f}"))
    print(f"{model.name}: a prompt of {n_prompt} random tokens, then {n_new} sampled")
    print_table(rows)


def _round(model: Model, n_prompt: int, n_new: int) -> tuple[float, ...]:
    """Prompt and generation rates, then a new token's seconds of queueing and of computing."""
    from pronk.engine.request import Request

    prompt = random.choices(range(model.tokenizer.vocab_size), k=n_prompt)
    with model.submit(Request(prompt, {"max_tokens": n_new + 1, "ignore_eos": True})) as handle:
        next(iter(handle))
        before = model.stats()
        timings, after = handle.results()[0].timings, model.stats()
    spent = ("queueing_seconds", "computing_seconds")
    each = ((getattr(after, name) - getattr(before, name)) / n_new for name in spent)
    return n_prompt / timings.prompt_seconds, n_new / timings.generate_seconds, *each
