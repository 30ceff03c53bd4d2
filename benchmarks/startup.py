"""Start-up, loading and peak memory of `pronk run`, each in a new process. Prints a Markdown table. Needs Unix.

python -m benchmarks.startup 135m-q8_0 1b-q4_0 [-- FLAGS FOR pronk run]
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rig import environment

ROUNDS = 5


def run(path, flags, **variables):
    """Seconds to the first character, seconds to load, and peak bytes."""
    command = [sys.executable, "-m", "pronk", "run", path, "Why is the sky blue?", "--max-tokens", "8", *flags]
    began = time.perf_counter()
    child = subprocess.Popen(command, env=environment(**variables), stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    child.stdout.read(1)
    first = time.perf_counter() - began
    report = child.stderr.read().decode()
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, report
    return (
        first,
        float(re.search(r"loaded in ([\d.]+)", report)[1]),
        usage.ru_maxrss * (1024, 1)[sys.platform == "darwin"],
    )


def main():
    names, _, flags = " ".join(sys.argv[1:]).partition(" -- ")
    # In another process, because a child's peak memory starts from its parent's.
    paths = subprocess.check_output([sys.executable, "-m", "benchmarks.models", *names.split()], text=True).splitlines()
    print("| Model | File, MB | First token, s | Without a kernel cache, s | Imports and load, s | Peak memory, MB |")
    print("|---" + "|--:" * 5 + "|")
    for name, path in zip(names.split(), paths, strict=True):
        with tempfile.TemporaryDirectory() as empty:
            cold = run(path, flags.split(), PRONK_CACHE=empty)[0]
            runs = [run(path, flags.split(), PRONK_CACHE=empty) for _ in range(ROUNDS)]
        size = Path(path).stat().st_size
        first, load, peak = map(statistics.median, zip(*runs, strict=True))
        print(f"| {name} | {size / 1e6:,.0f} | {first:.2f} | {cold:.2f} | {load:.2f} | {peak / 1e6:,.0f} |")


if __name__ == "__main__":
    main()
