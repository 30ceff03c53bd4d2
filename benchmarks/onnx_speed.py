"""ONNX through pronk, against Optimum, onnxruntime-genai and pronk's own back end; and the memory pool's peak.

    python benchmarks/onnx_speed.py speed pronk=FOLDER genai=FOLDER optimum=FOLDER pronk=model.gguf
    python benchmarks/onnx_speed.py memory SPLIT_FOLDER --megabytes 700

Each contestant has a process of its own, Optimum's in the environment that .ci/onnx-fixtures makes.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

OPTIMUM_PYTHON = Path(__file__).parents[1] / ".venv-optimum" / "bin" / "python"
CASES = {"generation": (8, 64), "prompt": (256, 1)}  # tokens in and out


def open_pronk(path, threads):
    import pronk

    model = pronk.load(path, threads=threads, speculate=False)
    return lambda prompt, count: model.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True).tokens


def open_genai(path, threads):
    import onnxruntime_genai as genai

    config = genai.Config(path)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def generate(prompt, count):
        params = genai.GeneratorParams(model)
        params.set_search_options(do_sample=False, min_length=len(prompt) + count, max_length=len(prompt) + count)
        generator = genai.Generator(model, params)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return list(generator.get_sequence(0)[len(prompt) :])

    return generate


def open_optimum(path, threads):
    import onnxruntime
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    torch.set_num_threads(1)  # its idle threads would spin against ONNX Runtime's
    model = ORTModelForCausalLM.from_pretrained(path, session_options=options)

    def generate(prompt, count):
        ids = torch.tensor([prompt])
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)[0, len(prompt) :]

    return generate


def serve(args):
    """Answer each line of [prompt, count] with the seconds that it took."""
    engine, path = args.contestant.split("=", 1)
    generate = {"pronk": open_pronk, "genai": open_genai, "optimum": open_optimum}[engine](path, args.threads)
    for line in sys.stdin:
        prompt, count = json.loads(line)
        started = time.perf_counter()
        assert len(generate(prompt, count)) == count
        print(time.perf_counter() - started, flush=True)


def speed(args):
    def start(contestant):
        python = OPTIMUM_PYTHON if contestant.startswith("optimum=") else sys.executable
        command = [python, __file__, "--threads", str(args.threads), "serve", contestant]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(worker, n_in, n_out):
        print(json.dumps([[tokens.randrange(100, 30000) for _ in range(n_in)], n_out]), file=worker.stdin, flush=True)
        seconds = float(worker.stdout.readline())
        time.sleep(0.05)  # until its threads stop spinning
        return max(n_in, n_out) / seconds

    tokens, workers = random.Random(0), [start(contestant) for contestant in args.contestants]
    for worker in workers:
        run(worker, 8, 4)
    for case, lengths in CASES.items():
        rounds = [[run(worker, *lengths) for worker in workers] for _ in range(args.rounds)]
        for index, contestant in enumerate(args.contestants):
            rate = statistics.median(rates[index] for rates in rounds)
            ratio = statistics.median(rates[0] / rates[index] for rates in rounds)
            print(f"{case:10} {rate:8.1f} tok/s   the first is {ratio:.2f}x   {contestant}")
    for worker in workers:
        worker.communicate()


def evict_the_largest(sizes, budget):
    """The bytes that llama.onnx's pool loads for a token, once it has settled."""
    held = {}
    for _ in range(3):
        loaded = 0
        for index, size in enumerate(sizes):
            if index in held:
                continue
            if budget - sum(held.values()) < size:
                while held and budget - sum(held.values()) < max(size, budget / 2):
                    del held[max(held, key=held.get)]
            held[index] = size
            loaded += size
    return loaded


def memory(args):
    """Linux only: it reads the kernel's counts of bytes read and of peak resident memory."""
    import resource

    import psutil

    import pronk
    from pronk.backends.onnx.layout import find_layout

    limit = args.megabytes * 10**6
    model = pronk.load(args.folder, memory_limit=limit, threads=args.threads, speculate=False)

    def generate(prompt, count):
        before, started = psutil.Process().io_counters().read_chars, time.perf_counter()
        model.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True)
        return (psutil.Process().io_counters().read_chars - before) / count, (time.perf_counter() - started) / count

    generate("A long prompt makes the peak. " * 40, 1)
    n_bytes, seconds = generate("Once", 8)
    sizes = [path.stat().st_size for path in find_layout(args.folder).graphs]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"graphs {sum(sizes) / 1e6:,.0f} MB, peak {peak / 1e6:,.0f} MB, {1 / seconds:.2f} tok/s")
    print(
        f"loaded per token: {n_bytes / 1e6:,.0f} MB; llama.onnx's rule: {evict_the_largest(sizes, limit) / 1e6:,.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    commands = parser.add_subparsers(required=True)
    parsers = {command: commands.add_parser(command.__name__) for command in (speed, memory, serve)}
    for command, its_parser in parsers.items():
        its_parser.set_defaults(command=command)
    parsers[speed].add_argument("contestants", nargs="+", metavar="ENGINE=PATH")
    parsers[serve].add_argument("contestant")
    parsers[memory].add_argument("folder")
    parsers[memory].add_argument("--megabytes", type=int, default=700)
    arguments = parser.parse_args()
    arguments.command(arguments)
