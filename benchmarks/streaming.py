"""Generation under a memory limit: peak memory, and the rate beside that of plainly reading the cache file. Linux.

python -m benchmarks.streaming 1b-q8_0 600MB [--cold]

With --cold, each stretch is dropped from the page cache once it has been used, so every read goes to the disk. The
plain read is then the faster of a buffered and a direct one.
"""

import argparse
import hashlib
import json
import mmap
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

import pronk

PROMPT, N_NEW = list(range(1000, 1064)), 12


def measure(path, limit, cold):
    model = pronk.load(path, device="cpu", memory_limit=limit or None, speculate=False)
    if (streamer := model._driver._engine._runner._streamer) and cold:
        keep_cold(streamer)
    before = psutil.Process().io_counters().read_bytes
    out = model.generate(PROMPT, max_tokens=N_NEW + 1, seed=1, ignore_eos=True, logprobs=5)
    return {
        "rate": N_NEW / out.timings.generate_seconds,
        "streamed": streamer.streamed_bytes if streamer else 0,
        "from_disk": (psutil.Process().io_counters().read_bytes - before) / (N_NEW + 1),
        "file": streamer and streamer._file._file.name,
        "peak": int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024,
        "digest": hashlib.sha256(repr(out.logprobs).encode()).hexdigest(),
    }


def keep_cold(streamer):
    holding, descriptor, starts = streamer.holding, streamer._file._file.fileno(), streamer._file._starts
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    @contextmanager
    def then_dropping(stretch):
        with holding(stretch):
            yield
        for matrix in streamer._streamed(stretch):
            os.posix_fadvise(descriptor, starts[matrix], matrix.n_bytes, os.POSIX_FADV_DONTNEED)

    streamer.holding = then_dropping


def read_rate(path, cold, flags):
    """A cold read drops what is behind it, as the streaming did, so that both use the same memory again."""
    descriptor, buffer = os.open(path, os.O_RDONLY | flags), mmap.mmap(-1, 1 << (24 if cold else 20))
    began = time.perf_counter()
    while os.readv(descriptor, [buffer]) == len(buffer):
        if cold:
            os.posix_fadvise(descriptor, 0, os.lseek(descriptor, 0, os.SEEK_CUR), os.POSIX_FADV_DONTNEED)
    seconds = time.perf_counter() - began
    os.close(descriptor)
    return Path(path).stat().st_size / seconds


def main(name, limit, cold):
    from benchmarks.models import model_file

    def in_new_process(limit, cold=False):
        arguments = json.dumps([str(model_file(name)), limit, cold])
        return json.loads(
            subprocess.check_output([sys.executable, "-m", "benchmarks.streaming", "--measure", arguments])
        )

    whole, first, again = in_new_process(""), in_new_process(limit), in_new_process(limit, cold)
    assert whole["digest"] == first["digest"] == again["digest"], "the log-probabilities differ"
    streamed = again["streamed"] * again["rate"]
    plainly = max(read_rate(again["file"], cold, flags) for flags in (0, os.O_DIRECT * cold))
    print(f"{name} under {limit}: peak {max(first['peak'], again['peak']) / 1e6:,.0f} MB, the same bits")
    print(f"{again['rate']:.1f} tok/s against {whole['rate']:.1f} in memory; {again['streamed'] / 1e6:,.0f} MB a token")
    print(f"{again['from_disk'] / 1e6:,.0f} MB a step came from the disk")
    print(f"streamed at {streamed / 1e9:.2f} GB/s; the file reads at {plainly / 1e9:.2f} GB/s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*json.loads(sys.argv[2]))))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("name")
        parser.add_argument("limit")
        parser.add_argument("--cold", action="store_true")
        main(**vars(parser.parse_args()))
