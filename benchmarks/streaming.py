"""Generation under a memory limit: peak memory, and the rate beside that of plainly reading the cache file. Linux.

python -m benchmarks.streaming 1b-q8_0 600MB
"""

import hashlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pronk
from pronk.jit.cache import cache_directory

PROMPT, N_NEW = list(range(1000, 1064)), 12


def measure(path, limit):
    model = pronk.load(path, device="cpu", memory_limit=limit or None, speculate=False)
    out = model.generate(PROMPT, max_tokens=N_NEW + 1, seed=1, ignore_eos=True, logprobs=5)
    streamer = model._driver._engine._runner._streamer
    return {
        "rate": N_NEW / out.timings.generate_seconds,
        "streamed": streamer.streamed_bytes if streamer else 0,
        "peak": int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024,
        "digest": hashlib.sha256(repr(out.logprobs).encode()).hexdigest(),
    }


def read_rate():
    newest, buffer = max((cache_directory() / "weights").iterdir(), key=lambda f: f.stat().st_mtime), bytearray(1 << 20)
    began = time.perf_counter()
    with newest.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return newest.stat().st_size / (time.perf_counter() - began)


def main(name, limit):
    from benchmarks.models import model_file

    def in_new_process(limit):
        command = [sys.executable, "-m", "benchmarks.streaming", "--measure", model_file(name), limit]
        return json.loads(subprocess.check_output(command))

    whole, first, again = in_new_process(""), in_new_process(limit), in_new_process(limit)
    assert whole["digest"] == first["digest"] == again["digest"], "the log-probabilities differ"
    streamed = again["streamed"] * again["rate"]
    print(f"{name} under {limit}: peak {max(first['peak'], again['peak']) / 1e6:,.0f} MB, the same bits")
    print(f"{again['rate']:.1f} tok/s against {whole['rate']:.1f} in memory; {again['streamed'] / 1e6:,.0f} MB a token")
    print(f"streamed at {streamed / 1e9:.1f} GB/s; the file reads at {read_rate() / 1e9:.1f} GB/s")


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[2:]))) if sys.argv[1] == "--measure" else main(*sys.argv[1:])
