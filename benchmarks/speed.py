"""Prompts and generation through `generate`, beside llama.cpp and the machine's limits. Prints a Markdown table.

python -m benchmarks.speed 135m-q8_0 1b-q4_k_m FILE.gguf [--depth 4096] [--sequences 16]

The contestants alternate, on fresh random prompts with speculation off, and each figure is a median of the rounds.
llama.cpp gets whichever of flash attention on and off is faster for it, apart for prompts and for generation.
"""

import argparse
import time

import numpy as np

import pronk
from benchmarks.limits import Limits
from benchmarks.models import model_file
from benchmarks.peer import BatchedPeer, system_info
from pronk.backends.common.settings import Settings
from pronk.jit import current_isa
from pronk.jit.cores import usable_cores
from pronk.model.checkpoint import open_checkpoint
from pronk.model.parts import Linear, find
from pronk.model.runner import PAGE_SIZE
from pronk.quant.formats import FloatFormat

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}  # llama.cpp's defaults
_PAUSE_SECONDS = 0.05  # lets the other contestant's threads fall asleep


def pronk_seconds(model, prompts, n_new):
    """As `BatchedPeer.generate`. Several prompts are read first, so that the generation is timed with all at once."""
    options = {**SAMPLING, "min_p": 0, "ignore_eos": True}
    if len(prompts) == 1:
        timings = model.generate(prompts[0], max_tokens=n_new + 1, **options).timings
        return timings.queue_seconds + timings.prompt_seconds, timings.generate_seconds
    began = time.perf_counter()
    model.generate_many(prompts, max_tokens=1, progress=False, **options)
    prompted = time.perf_counter()
    model.generate_many(prompts, max_tokens=n_new, progress=False, **options)  # all but a last token is cached
    return prompted - began, time.perf_counter() - prompted


def work_per_token(decoder, position):
    """Operations in the layers' matrices, and bytes read for a step at this position."""
    linears = list(find(decoder.layers, Linear))
    cache_bytes = sum(group.page_bytes for group in Settings().spec_of(decoder).cache_groups) / PAGE_SIZE * position
    operations = sum(2 * linear.weight.n_rows * linear.weight.n_columns for linear in linears)
    return operations, sum(linear.weight.n_bytes for linear in (*linears, decoder.head)) + cache_bytes


def compare(name, args, limits):
    path, rng, depth = model_file(name), np.random.default_rng(0), args.depth
    decoder, context = open_checkpoint(path).decoder, depth + args.prompt + args.new + 1
    form = decoder.layers[0].feed_forward.up.weight.format
    model = pronk.load(path, threads=args.threads, speculate=False, progress=False)
    peer = BatchedPeer(path, threads=args.threads, context=context, sequences=args.sequences)
    history = rng.integers(100, decoder.vocab_size, depth).tolist()

    def prompts(length=args.prompt):
        return [history + rng.integers(100, decoder.vocab_size, length).tolist() for _ in range(args.sequences)]

    def start_peer(flash_attention):
        peer.reset(flash_attention)
        peer.feed(history or [1])

    def peer_seconds():
        return peer.generate(prompts(), args.new, start=depth, **SAMPLING)

    trials = {}
    for flash_attention in args.flash:
        start_peer(flash_attention)
        trials[flash_attention] = peer_seconds() if len(args.flash) > 1 else (0, 0)
    best = [min(trials, key=lambda setting: trials[setting][job]) for job in range(2)]
    pronk_seconds(model, prompts(1), 1)

    rounds, bandwidths = {}, []
    for setting in sorted(set(best)):
        if setting != args.flash[-1] or len(set(best)) > 1:
            start_peer(setting)
        for _ in range(args.rounds):
            time.sleep(_PAUSE_SECONDS)
            ours = pronk_seconds(model, prompts(), args.new)
            bandwidths.append((limits.bandwidth(), ours[1]))
            time.sleep(_PAUSE_SECONDS)
            rounds.setdefault(setting, []).append((ours, peer_seconds()))
    peer.close()

    operations, n_bytes = work_per_token(decoder, depth + args.prompt + args.new // 2)
    cells = [name]
    for job, count in enumerate((args.prompt * args.sequences, args.new * args.sequences)):
        ours, theirs = count / np.array(rounds[best[job]])[:, :, job].T
        cells += [f"{np.median(ours):,.1f}", f"{np.median(theirs):,.1f}", f"{np.median(ours / theirs):.2f}x"]
        if job == 0 or args.sequences > 1:
            share = np.median(ours) * operations / limits.peak("float" if isinstance(form, FloatFormat) else "int8")
        else:
            share = np.median([n_bytes * args.new / seconds / bandwidth for bandwidth, seconds in bandwidths])
        cells.append(f"{share:.0%}")
    print("|", " | ".join(cells), "|", f"{np.median(bandwidths, 0)[0] / 1e9:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="SIZE-MIX as in benchmarks/models.py, or a GGUF file")
    parser.add_argument("--prompt", type=int, help="tokens in each prompt (512; with several sequences, 33)")
    parser.add_argument("--new", type=int, default=48, help="tokens to generate")
    parser.add_argument("--depth", type=int, default=0, help="tokens already in the cache, a multiple of 32")
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--flash", type=int, nargs="+", default=[0, 1], help="llama.cpp's settings to choose from")
    args = parser.parse_args()
    args.prompt = args.prompt or (512 if args.sequences == 1 else PAGE_SIZE + 1)
    limits = Limits(args.threads)
    peaks = f"{limits.peak('int8') / 1e9:.0f} int8 GOP/s, {limits.peak('float') / 1e9:.0f} GFLOP/s"
    print(f"pronk: {current_isa().name}, {args.threads} threads, {peaks}\nllama.cpp: {system_info()}\n")
    print("| Model | Prompt | llama.cpp | Ratio | Of limit | Generation | llama.cpp | Ratio | Of limit | GB/s |")
    print("|---" + "|--:" * 9 + "|")
    for name in args.models:
        compare(name, args, limits)


if __name__ == "__main__":
    main()
