"""Prompts and generation through `generate`, beside llama.cpp and the machine's limits. Prints a Markdown table.

python -m benchmarks.speed 135m-q8_0 1b-q4_k_m FILE.gguf [--depth 4096] [--sequences 16]

The contestants alternate, on fresh random prompts with speculation off, and each figure is a median of the rounds.
llama.cpp gets whichever of flash attention on and off is faster for it, apart for prompts and for generation.
"""

import argparse
import time
from contextlib import closing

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


class Contest:
    def __init__(self, name, args, limits):
        path, self._args, self._limits = model_file(name), args, limits
        self._decoder, self._rng = open_checkpoint(path).decoder, np.random.default_rng(0)
        self._model = pronk.load(path, device="cpu", threads=args.threads, speculate=False, progress=False)
        context = args.depth + args.prompt + args.new + 1
        self._peer = BatchedPeer(path, threads=args.threads, context=context, sequences=args.sequences)
        self._history, self._flash_attention = self._random(args.depth), None
        self._operations, self._bytes = work_per_token(self._decoder, context - args.new // 2)

    def prompts(self):
        def ours():
            return pronk_seconds(self._model, self._fresh(), 0)[0]

        def theirs():
            return self._peer.generate(self._fresh(), 0, start=self._args.depth, **SAMPLING)[0]

        rates, _ = self._alternate(ours, theirs, lambda: None, self._args.prompt)
        return self._cells(rates, self._share_of_peak(rates))

    def generation(self):
        """From prompts that both have cached."""
        prompts, n_new = self._fresh(), self._args.new

        def ours():
            return pronk_seconds(self._model, prompts, n_new)[1]

        def theirs():
            return self._peer.generate(prompts, n_new, start=len(prompts[0]) - 1, **SAMPLING)[1]

        def prepare():
            for sequence, prompt in enumerate(prompts):
                self._peer.feed(prompt[self._args.depth :], self._args.depth, sequence)

        rates, bandwidths = self._alternate(ours, theirs, prepare, n_new)
        share = self._share_of_peak(rates) if len(prompts) > 1 else np.median(rates[0] * self._bytes / bandwidths)
        return [*self._cells(rates, share), f"{np.median(bandwidths) / 1e9:.0f}"]

    def close(self):
        self._model.close()
        self._peer.close()

    def _random(self, count):
        return self._rng.integers(100, self._decoder.vocab_size, count).tolist()

    def _fresh(self):
        return [self._history + self._random(self._args.prompt) for _ in range(self._args.sequences)]

    def _set_up_peer(self, flash_attention):
        if flash_attention != self._flash_attention:
            self._flash_attention = flash_attention
            self._peer.reset(flash_attention)
            for sequence in range(self._args.sequences):
                self._peer.feed(self._history, 0, sequence)

    def _alternate(self, ours, theirs, prepare, n_tokens):
        """[both, rounds] tokens a second, and each round's bandwidth."""
        trials = {}
        for setting in self._args.flash:
            self._set_up_peer(setting)
            prepare()
            trials[setting] = theirs()
        if (best := min(trials, key=trials.get)) != setting:
            self._set_up_peer(best)
            prepare()
        ours()
        rounds = []
        for _ in range(self._args.rounds):
            rounds.append(
                [time.sleep(_PAUSE_SECONDS) or measure() for measure in (ours, self._limits.bandwidth, theirs)]
            )
        rounds = np.array(rounds).T
        return n_tokens * self._args.sequences / rounds[::2], rounds[1]

    def _share_of_peak(self, rates):
        is_float = isinstance(self._decoder.layers[0].feed_forward.up.weight.format, FloatFormat)
        return np.median(rates[0]) * self._operations / self._limits.peak("float" if is_float else "int8")

    @staticmethod
    def _cells(rates, share):
        ours, theirs = rates
        return [
            f"{np.median(ours):,.1f}",
            f"{np.median(theirs):,.1f}",
            f"{np.median(ours / theirs):.2f}x",
            f"{share:.0%}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="SIZE-MIX as in benchmarks/models.py, or a GGUF file")
    parser.add_argument("--prompt", type=int, help="tokens in each prompt (512; with several sequences, 33)")
    parser.add_argument("--new", type=int, default=48, help="tokens to generate")
    parser.add_argument("--depth", type=int, default=0, help="tokens already in the cache, a multiple of 32")
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--flash", type=int, nargs="+", default=[1, 0], help="llama.cpp's settings to choose from")
    parser.add_argument("--only", choices=["prompts", "generation"])
    args = parser.parse_args()
    args.prompt = args.prompt or (512 if args.sequences == 1 else PAGE_SIZE + 1)
    limits = Limits(args.threads)
    peaks = f"{limits.peak('int8') / 1e9:.0f} int8 GOP/s, {limits.peak('float') / 1e9:.0f} GFLOP/s"
    print(f"pronk: {current_isa().name}, {args.threads} threads, {peaks}\nllama.cpp: {system_info()}\n")
    print("| Model | Prompt | llama.cpp | Ratio | Of limit | Generation | llama.cpp | Ratio | Of limit | GB/s |")
    print("|---" + "|--:" * 9 + "|")
    for name in args.models:
        with closing(Contest(name, args, limits)) as contest:
            prompts = [""] * 4 if args.only == "generation" else contest.prompts()
            generation = [""] * 5 if args.only == "prompts" else contest.generation()
        print("|", " | ".join([name, *prompts, *generation]), "|", flush=True)


if __name__ == "__main__":
    main()
