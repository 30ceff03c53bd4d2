"""Prompts and generation through `generate`, beside llama.cpp and the machine's limits. Prints a Markdown table.

python -m benchmarks.speed 135m-q8_0 1b-q4_k_m FILE.gguf [--depth 4096] [--sequences 16]

The contestants alternate, on fresh random prompts with speculation off, and each figure is a median of the rounds.
llama.cpp gets whichever of flash attention on and off is faster for it, apart for prompts and for generation.
"""

import argparse
from statistics import median

from benchmarks.contest import Contest
from benchmarks.limits import describe_machine
from benchmarks.peer import system_info
from benchmarks.race import measure
from benchmarks.rig import Rig
from pronk.jit.cores import usable_cores
from pronk.model.runner import PAGE_SIZE


def cells(result):
    rates = [f"{result.rate(seconds):,.1f}" for seconds in (result.ours, result.theirs)]
    return [*rates, f"{result.ratio:.2f}x", f"{result.share:.0%}"]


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
    job = {name: getattr(args, name) for name in ("prompt", "new", "depth", "sequences", "flash")}
    print(f"pronk: {describe_machine(args.threads)}\nllama.cpp: {system_info()}\n")
    print("| Model | Prompt | llama.cpp | Ratio | Of limit | Generation | llama.cpp | Ratio | Of limit | GB/s |")
    print("|---" + "|--:" * 9 + "|")
    for name in args.models:
        with Rig(args.threads) as rig:
            contest, prompts, generation = Contest(rig, name, **job), [""] * 4, [""] * 5
            if args.only != "generation":
                prompts = cells(measure(contest.prompts(), args.rounds))
            if args.only != "prompts":
                generation = cells(measure(contest.generation(), args.rounds))
                generation.append(f"{median(contest.bandwidths[-args.rounds :]) / 1e9:.0f}")
        print("|", " | ".join([name, *prompts, *generation]), "|", flush=True)


if __name__ == "__main__":
    main()
