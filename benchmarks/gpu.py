"""On a machine with a GPU: run the tests of the GPU back ends there, then time them. Needs no network.

python -m benchmarks.gpu
python -m benchmarks.gpu --no-tests --devices cuda --models 7b-bf16 7b-q4_0

Models have real shapes and random weights. Steps are timed at the Runner, read-back and choice of token included.
With an NVIDIA card, its limits are measured too, and so is transformers with a static cache and torch.compile.
"""

import argparse
import gc
import subprocess
import sys
from array import array
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from time import perf_counter
from unittest.mock import patch

from benchmarks import models
from pronk.api.placement import GPU_BACK_ENDS, gpus
from pronk.backends.common.gpu.runner import Timings
from pronk.backends.common.settings import Settings
from pronk.errors import DeviceError
from pronk.model.parts import Linear, find
from pronk.model.runner import PAGE_SIZE, Batch, Chunk
from pronk.quant.formats import FORMATS
from tests.backends import builders

# "floor" has the 1B's dispatches and next to no work, so it shows what the driver and Python cost.
SHAPES = {**models.SHAPES, "floor": (32, 32, 22, 1, 1)}
RUNNERS = {"cuda": "CudaRunner", "webgpu": "WebGpuRunner"}


def vocab_of(size):
    return 64 if size == "floor" else 32000


def random_decoder(size, form):
    width, inner, n_layers, n_heads, n_kv_heads = SHAPES[size]
    design = builders.Design((form,), width, inner, vocab_of(size), n_layers, n_heads, n_kv_heads, width // n_heads)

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


def time_pronk(back_end, decoder, args):
    n_pages = -(-max(args.prompt, args.context + 1) // PAGE_SIZE)
    settings = Settings(
        context=n_pages * PAGE_SIZE,
        cache_tokens=args.sequences * n_pages * PAGE_SIZE,
        max_tokens=max(args.prompt, args.context, args.sequences),
        max_outputs=args.sequences,
    )
    runner = getattr(import_module(f"pronk.backends.{back_end}.runner"), RUNNERS[back_end])(decoder, settings)
    tables = [[array("i", range(n * n_pages, (n + 1) * n_pages))] for n in range(args.sequences)]

    def step(sequences, count, start):
        tokens = builders.random_tokens(decoder, count + args.sequences)
        batch = Batch([Chunk(n, tokens[n : n + count], start, tables[n], 1) for n in sequences], greedy=True)
        return lambda: runner.submit(batch).result().argmax(1)

    prompt = seconds(step([0], args.prompt, 0), args.rounds)
    for n in range(args.sequences):
        step([n], args.context, 0)()
    batched = seconds(step(range(args.sequences), 1, args.context), args.rounds)
    seconds(one := step([0], 1, args.context), 1)
    runner.timings = timings = Timings()
    single = seconds(one, 10 * args.rounds)
    return single, prompt, batched, timings.dispatches // timings.steps, timings.queueing_seconds / timings.steps


def time_transformers(size, args, place):
    import torch
    import transformers

    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = transformers.LlamaConfig(vocab_size=vocab_of(size), **dict(zip(names, SHAPES[size], strict=True)))
    with torch.device(place):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    n_steps = 4 * args.rounds

    def generating(n_sequences, n_prompt, n_new):
        """On a card, `generate` compiles its steps when the cache is static."""
        tokens = torch.randint(vocab_of(size), (n_sequences, n_prompt), device=place)
        options = {"min_new_tokens": n_new, "max_new_tokens": n_new, "do_sample": False, "pad_token_id": 0}
        options |= {"attention_mask": torch.ones_like(tokens), "cache_implementation": "static"}
        return seconds(lambda: model.generate(tokens, **options).cpu(), 3)

    def per_step(n_sequences):
        longer, shorter = (generating(n_sequences, args.context, n_new) for n_new in (2 + n_steps, 2))
        return (longer - shorter) / n_steps

    return per_step(1), generating(1, args.prompt, 1), per_step(args.sequences)


def card_limits():
    """Bytes read a second, and bfloat16 operations a second, as torch reaches them."""
    import torch

    values = torch.ones(1 << 28, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    reading = seconds(lambda: [values.sum() for _ in range(10)][-1].item(), 5) / 10
    multiplying = seconds(lambda: [(matrix @ matrix)[0, 0].clone() for _ in range(10)][-1].item(), 5) / 10
    return values.nbytes / reading, 2 * 8192**3 / multiplying


def usable(back_ends, allow_software):
    for back_end in back_ends:
        try:
            found = [gpu for gpu in gpus(back_end)[:1] if allow_software or not gpu.is_software]
        except DeviceError as error:
            print(error)
            continue
        print(f"{back_end}: {found[0].name if found else 'no GPU'}")
        yield from found


def report(name, runner, args, decoder, limits, single, prompt, batched, dispatches=None, queueing=None):
    cells = [name, runner, f"{1 / single:,.1f}", f"{args.prompt / prompt:,.0f}", f"{args.sequences / batched:,.0f}"]
    shares = ["", ""]
    if limits:
        weights = [linear.weight for linear in find(decoder.layers, Linear)]
        n_bytes = sum(weight.n_bytes for weight in [*weights, decoder.head.weight])
        n_operations = 2 * args.prompt * sum(weight.n_rows * weight.n_columns for weight in weights)
        shares = [f"{n_bytes / single / limits[0]:.0%}", f"{n_operations / prompt / limits[1]:.0%}"]
    costs = [str(dispatches), f"{1000 * queueing:.2f}"] if dispatches else ["", ""]
    print("|", " | ".join(cells + shares + costs), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", nargs="+", choices=GPU_BACK_ENDS, default=GPU_BACK_ENDS)
    parser.add_argument("--models", nargs="+", default=["floor-q4_0", "1b-q4_0", "1b-bf16", "7b-q4_0", "7b-bf16"])
    parser.add_argument("--prompt", type=int, default=512, help="tokens in the prompt that is timed")
    parser.add_argument("--context", type=int, default=127, help="tokens before a step that is timed")
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--software", action="store_true", help="accept a software device, whose times mean nothing")
    args = parser.parse_args()
    devices = list(usable(args.devices, args.software))
    if not devices:
        sys.exit("there is no GPU to time")
    suites = [f"tests/backends/{device.back_end}" for device in devices]
    failed = not args.no_tests and subprocess.run([sys.executable, "-m", "pytest", "-q", *suites]).returncode

    limits, has_cuda = None, any(device.back_end == "cuda" for device in devices)
    if has_card := any(device.back_end == "cuda" and not device.is_software for device in devices):
        limits = card_limits()
        print(f"The card reads {limits[0] / 1e9:,.0f} GB/s and multiplies at {limits[1] / 1e12:,.0f} TFLOP/s.")
    print(f"\n| Model | Runner | One stream, tok/s | Prompt, tok/s | {args.sequences} streams, tok/s ", end="")
    print("| Of bandwidth | Of tensor peak | Dispatches | Queueing, ms |\n|---|---|" + "--:|" * 7)
    for name in args.models:
        size, form = name.split("-")
        decoder = random_decoder(size, FORMATS[form.upper()])
        for device in devices:
            gc.collect()
            try:
                report(name, device.back_end, args, decoder, limits, *time_pronk(device.back_end, decoder, args))
            except DeviceError as error:
                print(f"| {name} | {device.back_end} | {error} |")
        if has_cuda and form == "bf16" and find_spec("transformers"):
            gc.collect()
            times = time_transformers(size, args, "cuda" if has_card else "cpu")
            report(name, "transformers", args, decoder, limits, *times)
    sys.exit("the tests failed, so these times are of wrong results" if failed else 0)


if __name__ == "__main__":
    main()
