"""ONNX through pronk, against Optimum, onnxruntime-genai or pronk on another model; and the memory pool's peak.

    python -m benchmarks.onnx_speed speed FOLDER genai|optimum|OTHER_MODEL
    python -m benchmarks.onnx_speed memory SPLIT_FOLDER --megabytes 700

Optimum runs in the environment that .ci/onnx-fixtures makes.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import psutil

from benchmarks import onnx_peers
from benchmarks.race import Race, measure, timed
from benchmarks.rig import Rig
from benchmarks.suite.table import report
from pronk.backends.onnx.layout import find_layout

PEERS = {"genai": "onnxruntime-genai", "optimum": "Optimum"}


def python_for(engine):
    optimum = Path(__file__).parents[1] / ".venv-optimum" / "bin" / "python"
    if engine == "genai" and not find_spec("onnxruntime_genai"):
        raise ModuleNotFoundError(name="onnxruntime-genai")
    if engine == "optimum" and not optimum.exists():
        raise ModuleNotFoundError(name=".ci/onnx-fixtures")
    return optimum if engine == "optimum" else sys.executable


@cache
def _open_pronk(rig, path):
    model = rig.load(path)
    return lambda prompt, count: timed(model.generate, prompt, max_tokens=count, temperature=0, ignore_eos=True)


@cache
def _open_peer(rig, path, engine):
    command = [python_for(engine), "-P", onnx_peers.__file__, engine, path, str(rig.threads)]
    worker = rig.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def seconds(prompt, count):
        print(json.dumps([prompt, count]), file=worker.stdin, flush=True)
        if not (answer := worker.stdout.readline()):
            raise RuntimeError(f"{PEERS[engine]} stopped")
        return float(answer)

    return seconds


def race(rig, path, peer, n_prompt, n_new):
    """Timed whole. `peer` is an engine that runs the same graph, or another model for pronk."""
    open_peer = partial(_open_peer, rig, path, peer) if peer in PEERS else partial(_open_pronk, rig, peer)
    ours, theirs = (
        lambda opened=opened: opened()(rig.tokens(n_prompt), n_new)
        for opened in (partial(_open_pronk, rig, path), open_peer)
    )
    work = f"{n_new} new tokens after {n_prompt}" if n_new > 1 else f"{n_prompt} tokens"
    return Race(work, ours, PEERS.get(peer, f"pronk on {Path(peer).name}"), {"": theirs}, tokens=max(n_prompt, n_new))


def speed(rig, args):
    cases = {"generation": (8, 64), "prompt": (256, 1)}
    print(report({name: measure(race(rig, args.folder, args.peer, *lengths)) for name, lengths in cases.items()}))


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


def memory(rig, args):
    """Linux only: it reads the kernel's counts of bytes read and of peak resident memory."""
    import resource

    limit = args.megabytes * 10**6
    model = rig.load(args.folder, memory_limit=limit)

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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["speed", "memory"])
    parser.add_argument("folder")
    parser.add_argument("peer", nargs="?", default="genai")
    parser.add_argument("--megabytes", type=int, default=700)
    args = parser.parse_args()
    with Rig() as rig:
        {"speed": speed, "memory": memory}[args.command](rig, args)


if __name__ == "__main__":
    main()
