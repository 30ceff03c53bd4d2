"""Run one target under atheris. It goes on past a finding, and saves one input for each place that fails."""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path
from random import Random

import psutil

from fuzz import TARGETS, attempt

_INPUT_SECONDS = 5  # of processor time
_NATIVE_HANG_SECONDS = 120  # where Python cannot interrupt
_MEMORY_BYTES = 1 << 30  # beyond what the seeds take
_STRUCTURED_SHARE = 0.85  # of mutations, if the target has its own


class Hang(BaseException):
    """Not an Exception, so that pronk cannot take it for a damaged file."""


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("inputs", nargs="*", type=Path, help="saved inputs to run once, in place of fuzzing")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--out", type=Path, default=Path(".fuzz_cache"), help="for the corpus and the findings")
    args = parser.parse_args()
    for path in args.inputs:
        print(f"{path}: {attempt(import_module(f'fuzz.{args.target}'), path.read_bytes()) or 'accepted'}")
    if args.inputs:
        return 0
    corpus, findings = (args.out / args.target / name for name in ("corpus", "findings"))
    for folder in (corpus, findings):
        folder.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("PRONK_CACHE", str(args.out / "kernels"))  # keeps odd ones out of the usual cache
    earlier = {path: path.stat().st_mtime for path in findings.iterdir()}
    with tempfile.TemporaryDirectory() as scratch:  # libFuzzer ends its process, with no cleaning up
        child = multiprocessing.Process(target=fuzz, args=(args.target, args.seconds, corpus, findings, scratch))
        child.start()
        child.join()
    found = [path for path in sorted(findings.iterdir()) if path.stat().st_mtime != earlier.get(path)]
    print(f"{args.target}: {len(found)} findings", *found, sep="\n  ")
    return 1 if found or child.exitcode else 0


def fuzz(name, seconds, corpus, findings, scratch):
    import atheris

    tempfile.tempdir, seen = scratch, set()

    def test(data):
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _INPUT_SECONDS)
            attempt(target, data)
        except (Exception, Hang) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}") not in seen:
                seen.add(place)
                (findings / place).write_bytes(data)
                traceback.print_exception(error, limit=-4)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def mutate(data, most_bytes, seed):
        if hasattr(target, "mutate") and (random := Random(seed)).random() < _STRUCTURED_SHARE:
            return target.mutate(data, random)[:most_bytes]
        return atheris.Mutate(data, most_bytes)

    with atheris.instrument_imports(include=["pronk"], exclude=["pronk.jit", "pronk.backends.cpu"]):
        target = import_module(f"fuzz.{name}")
        seeds = list(target.seeds())
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
            attempt(target, seed)  # imports what pronk imports only on use
    signal.signal(signal.SIGVTALRM, _interrupt)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY_BYTES,) * 2)
    flags = {
        **{"max_total_time": seconds, "timeout": _NATIVE_HANG_SECONDS, "max_len": 2 * max(map(len, seeds)) + 4096},
        **{"artifact_prefix": f"{findings}/", "verbosity": 0, "print_final_stats": 1, "report_slow_units": 3600},
    }
    arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, test, custom_mutator=mutate)
    atheris.Fuzz()


def _interrupt(number, frame):
    raise Hang


if __name__ == "__main__":
    sys.exit(main())
