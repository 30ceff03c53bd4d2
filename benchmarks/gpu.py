"""On a machine with a GPU: run the tests of the GPU back ends there, then time them. Needs no network.

python -m benchmarks.gpu
python -m benchmarks.gpu --no-tests --devices cuda --models 7b-bf16 7b-q4_0

Models have real shapes and random weights. Steps are timed at the Runner, read-back and choice of token included.
With an NVIDIA card, its limits are measured too, and so are cuBLAS and transformers (static cache, torch.compile).
Each part has a process of its own, so one that fails, crashes or hangs costs only its own row.
"""

import argparse
import os
import sys
from array import array
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest.mock import patch

import psutil

from benchmarks import models
from pronk.api.placement import GPU_BACK_ENDS, gpus
from pronk.backends.common.gpu.runner import Timings
from pronk.backends.common.settings import Settings
from pronk.errors import DeviceError
from pronk.model.parts import Linear, find
from pronk.model.runner import PAGE_SIZE, Batch, Chunk, Cut
from pronk.quant.formats import FORMATS
from tests.backends import builders

# "floor" has the 1B's dispatches and next to no work, so it shows what the driver and Python cost.
SHAPES = {**models.SHAPES, "floor": (32, 32, 22, 1, 1)}
RUNNERS = {"cuda": "CudaRunner", "webgpu": "WebGpuRunner"}
GREEDY = Cut(temperature=0, top_k=0, top_p=1, min_p=0)


@dataclass
class Times:
    """In seconds. `single`, `batched` and `queueing` are of one step."""

    prompt: float
    single: float | None = None
    batched: float | None = None
    dispatches: int | None = None
    queueing: float | None = None


def vocab_of(size):
    return 64 if size == "floor" else 32000


def random_decoder(name):
    size, form = name.split("-")
    width, inner, n_layers, n_heads, n_kv_heads = SHAPES[size]
    formats = (FORMATS[form.upper()],)
    design = builders.Design(formats, width, inner, vocab_of(size), n_layers, n_heads, n_kv_heads, width // n_heads)

    def tensor(rng, form, n_rows, n_columns, size):
        return models._random_tensor(str(rng.random()), (n_rows, n_columns), form)

    with patch.object(builders, "random_tensor", tensor):
        return design.build()


def seconds(work, rounds):
    """The median, after three runs that compile and capture."""
    times = []
    for _ in range(3 + rounds):
        began = perf_counter()
        work()
        times.append(perf_counter() - began)
    return median(times[3:])


def time_pronk(name, args, back_end, overlaps=True):
    decoder, n_pages = random_decoder(name), args.context // PAGE_SIZE + 1
    all_pages = max(args.sequences * n_pages, args.prompt // PAGE_SIZE + 1)
    settings = Settings(
        context=max(args.prompt, args.context + 1),
        cache_tokens=all_pages * PAGE_SIZE,
        max_tokens=max(args.prompt, args.context, args.sequences),
        max_outputs=args.sequences,
    )
    runner = getattr(import_module(f"pronk.backends.{back_end}.runner"), RUNNERS[back_end])(decoder, settings)
    if not overlaps:
        runner.device.chip = replace(runner.device.chip, overlaps=False)

    def step(sequences, count, start):
        tokens = builders.random_tokens(decoder, count + args.sequences)
        chunks = [
            Chunk(n, tokens[n : n + count], start, [array("i", range(n * n_pages, all_pages))], 1) for n in sequences
        ]
        batch = Batch(chunks, cuts=[GREEDY] * len(chunks))
        return lambda: runner.submit(batch).result().argmax(1)

    prompt = seconds(step([0], args.prompt, 0), args.rounds)
    for n in range(args.sequences):
        step([n], args.context, 0)()
    batched = seconds(step(range(args.sequences), 1, args.context), args.rounds)
    seconds(one := step([0], 1, args.context), 1)
    runner.timings = timings = Timings()
    single = seconds(one, 10 * args.rounds)
    return Times(prompt, single, batched, timings.dispatches // timings.steps, timings.queueing_seconds / timings.steps)


def time_transformers(name, args, place):
    import torch
    import transformers

    size = name.split("-")[0]
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = transformers.LlamaConfig(vocab_size=vocab_of(size), **dict(zip(names, SHAPES[size], strict=True)))
    with torch.device(place):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    n_steps = 4 * args.rounds

    def generating(n_sequences, n_prompt, *counts):
        """On a card, `generate` compiles its steps for a static cache. Sharing one saves compiling them again."""
        tokens = torch.randint(vocab_of(size), (n_sequences, n_prompt), device=place)
        cache = transformers.StaticCache(config=config, max_cache_len=n_prompt + max(counts))
        options = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "pad_token_id": 0}

        def generate(count):
            cache.reset()
            model.generate(tokens, past_key_values=cache, min_new_tokens=count, max_new_tokens=count, **options).cpu()

        return [seconds(lambda count=count: generate(count), 3) for count in counts]

    def per_step(n_sequences):
        longer, shorter = generating(n_sequences, args.context, 2 + n_steps, 2)
        return (longer - shorter) / n_steps

    return Times(generating(1, args.prompt, 1)[0], per_step(1), per_step(args.sequences))


def time_cublas(name, args, place):
    """A prompt's products and nothing else: the most that cuBLAS could give."""
    import torch

    pairs = [
        [torch.randn(n_rows, columns, device=place, dtype=torch.bfloat16) for n_rows in (args.prompt, rows)]
        for rows, columns in (linear.weight.shape for linear in find(random_decoder(name).layers, Linear))
    ]
    return Times(seconds(lambda: [x @ weights.T for x, weights in pairs][-1][0, 0].item(), args.rounds))


def card_limits():
    """Bytes read a second, and bfloat16 operations a second, as torch reaches them."""
    import torch

    values = torch.randn(1 << 28, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    reading = seconds(lambda: [values.sum() for _ in range(10)][-1].item(), 5) / 10
    multiplying = seconds(lambda: [(matrix @ matrix)[0, 0].clone() for _ in range(10)][-1].item(), 5) / 10
    return values.nbytes / reading, 2 * 8192**3 / multiplying


def first_gpu(back_end):
    try:
        return gpus(back_end)[:1]
    except DeviceError as error:
        print(error)
        return []


def run_tests(back_end):
    import pytest

    if status := pytest.main(["-q", str(Path(__file__).parents[1] / "tests" / "backends" / back_end)]):
        sys.exit(int(status))


class Parts:
    def __init__(self, limit_seconds):
        self._limit_seconds, self.failed = limit_seconds, []

    def run(self, label, work, *arguments):
        """What `work` returns in a new process, or None."""
        answers = get_context("spawn").SimpleQueue()
        process = get_context("spawn").Process(target=_answer, args=(answers, work, arguments))
        process.start()
        process.join(self._limit_seconds)
        if process.is_alive():
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.join()
        if not answers.empty():
            return answers.get()
        print(f"{label} failed or ran out of time", flush=True)
        self.failed.append(label)
        return None


def _answer(answers, work, arguments):
    answers.put(work(*arguments))


def row(name, runner, times, args, limits):
    shares = [None, None]
    if limits:
        decoder = random_decoder(name)
        weights = [linear.weight for linear in find(decoder.layers, Linear)]
        n_bytes = sum(weight.n_bytes for weight in [*weights, decoder.head.weight])
        if times.dispatches:  # pronk's last layer finishes only the rows that are asked for
            weights = weights[:-3]
        n_operations = 2 * args.prompt * sum(weight.n_rows * weight.n_columns for weight in weights)
        shares = [times.single and n_bytes / times.single / limits[0], n_operations / times.prompt / limits[1]]
    speeds = (
        times.single and 1 / times.single,
        args.prompt / times.prompt,
        times.batched and args.sequences / times.batched,
    )
    values = *speeds, *shares, times.dispatches, times.queueing and 1000 * times.queueing
    styles = ",.1f", ",.0f", ",.0f", ".0%", ".0%", "d", ".2f"
    cells = ["" if value is None else format(value, style) for value, style in zip(values, styles, strict=True)]
    return f"| {name} | {runner} | {' | '.join(cells)} |"


def contestants(name, devices):
    for device in devices:
        yield device.back_end, time_pronk, device.back_end
        if device.back_end == "cuda" and name.startswith("7b") and "sm_90" in device.features:
            yield "cuda, no overlap", time_pronk, "cuda", False
        if device.back_end == "cuda" and name.endswith("bf16"):
            place = "cpu" if device.is_software else "cuda"
            yield "cuBLAS, products only", time_cublas, place
            yield "transformers", time_transformers, place


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", nargs="+", choices=GPU_BACK_ENDS, default=GPU_BACK_ENDS)
    parser.add_argument("--models", nargs="+", default=["floor-q4_0", "1b-q4_0", "1b-bf16", "7b-q4_0", "7b-bf16"])
    parser.add_argument("--prompt", type=int, default=512, help="tokens in the prompt that is timed")
    parser.add_argument("--context", type=int, default=127, help="tokens before a step that is timed")
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--limit", type=float, default=1800, help="seconds that one part may take")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--software", action="store_true", help="accept a software device, whose times mean nothing")
    args = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    parts, devices = Parts(args.limit), []
    for back_end in args.devices:
        found = parts.run(f"finding {back_end}", first_gpu, back_end) or []
        devices += (found := [gpu for gpu in found if args.software or not gpu.is_software])
        print(f"{back_end}: {found[0].name if found else 'no GPU'}", flush=True)
    if not devices:
        sys.exit("there is no GPU to time")
    for device in [] if args.no_tests else devices:
        parts.run(f"testing {device.back_end}", run_tests, device.back_end)

    has_card = any(device.back_end == "cuda" and not device.is_software for device in devices)
    if limits := has_card and parts.run("measuring the card", card_limits):
        print(f"The card reads {limits[0] / 1e9:,.0f} GB/s and multiplies at {limits[1] / 1e12:,.0f} TFLOP/s.")
    print(f"\n| Model | Runner | One stream, tok/s | Prompt, tok/s | {args.sequences} streams, tok/s ", end="")
    print("| Of bandwidth | Of tensor peak | Dispatches | Queueing, ms |\n|---|---|" + "--:|" * 7, flush=True)
    for name in args.models:
        for runner, work, *arguments in contestants(name, devices):
            if times := parts.run(f"{name} on {runner}", work, name, args, *arguments):
                print(row(name, runner, times, args, limits), flush=True)
    sys.exit(f"failed: {'; '.join(parts.failed)}" if parts.failed else 0)


if __name__ == "__main__":
    main()
