"""Runs each group of rows in a process of its own, so that neither a crash nor a library's threads reach the rest."""

import faulthandler
import json
import multiprocessing
import os
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import asdict

import psutil
import pytest

from benchmarks.race import Result, measure
from benchmarks.rig import Rig
from benchmarks.suite import adapters, converting, features, generating, onnx, serving, starting, structured, text
from benchmarks.suite.table import row

# Each is {a row's name: a function from a Rig to a Race}. A name is feature/interface/case.
GROUPS = [
    group
    for module in (starting, text, generating, features, serving, structured, adapters, converting, onnx)
    for group in module.GROUPS
]
_PATIENCE_SECONDS = 900  # for a row, with the making of its files


def read_results(path):
    """For each name its latest Result, or why it failed."""
    records = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {name: Result(**record) if isinstance(record, dict) else record for name, record in records}


def run_rows(names, path, threads, rounds):
    """Appends to `path`. Rows that it has are skipped, unless they failed."""
    done = {name for name, result in read_results(path).items() if isinstance(result, Result)}
    for index, group in enumerate(GROUPS):
        waiting = [name for name in group if name in names and name not in done]
        while waiting:
            n_begun = (spawn := multiprocessing.get_context("spawn")).RawValue("i", 0)
            worker = spawn.Process(target=_work, args=(index, waiting, n_begun, path, threads, rounds))
            worker.start()
            _wait_for(worker)
            current, *waiting = waiting[max(n_begun.value - 1, 0) :] or [None]
            if current:
                _record(path, current, f"its process ended with status {worker.exitcode}")


def _wait_for(worker):
    """And stop any servers that a crash leaves behind."""
    process, children = psutil.Process(worker.pid), set()
    while worker.is_alive():
        with suppress(psutil.Error):
            children.update(process.children(recursive=True))
        worker.join(1)
    for child in children:
        with suppress(psutil.Error):
            child.kill()


def _work(index, names, n_begun, path, threads, rounds):
    os.environ["TQDM_DISABLE"] = "1"
    with Rig(threads) as rig:
        for name in names:
            n_begun.value += 1
            faulthandler.dump_traceback_later(_PATIENCE_SECONDS * (rounds or 1), exit=True)
            began = time.perf_counter()
            try:
                result = measure(GROUPS[index][name](rig), rounds)
            except (Exception, pytest.skip.Exception) as error:  # the second, for missing test data
                traceback.print_exc()
                result = f"{type(error).__name__}: {error}"
            _record(path, name, result)
            print(f"{time.perf_counter() - began:3.0f} s", row(name, result), file=sys.stderr)
        n_begun.value += 1


def _record(path, name, result):
    with path.open("a") as file:
        print(json.dumps([name, asdict(result) if isinstance(result, Result) else result]), file=file)
