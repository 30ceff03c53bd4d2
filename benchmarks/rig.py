"""What races share: the thread count, fresh inputs, the machine's limits, and things to clear away afterwards."""

import os
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import cached_property
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

import pronk
from benchmarks.limits import Limits
from pronk.jit.cores import usable_cores

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}  # llama.cpp's defaults
RAW = {**SAMPLING, "min_p": 0, "ignore_eos": True}  # the same work in pronk


class Rig(ExitStack):
    def __init__(self, threads=None):
        super().__init__()
        self.threads, self._random = threads or usable_cores(), random.Random(0)

    @cached_property
    def limits(self):
        return Limits(self.threads)

    @property
    def llama_cpp(self):
        """benchmarks.peer, imported late so that pronk can be timed without it."""
        return import_module("benchmarks.peer")

    def load(self, source, **options):
        options = {"threads": self.threads, "device": "cpu", "speculate": False, "progress": False} | options
        return self.enter_context(pronk.load(source, **options))

    def peer(self, path, **options):
        return self.enter_context(closing(self.llama_cpp.BatchedPeer(path, threads=self.threads, **options)))

    def new_folder(self):
        return Path(self.enter_context(tempfile.TemporaryDirectory()))

    def flags(self):
        return ["--threads", self.threads, "--device", "cpu"]

    def tokens(self, count, vocab_size=30_000):
        """New at each call, so that no cache answers."""
        return [self._random.randrange(100, vocab_size) for _ in range(count)]

    def words(self, count):
        """Likewise, drawn from Python's manual."""
        return " ".join(self._random.choices(self._common_words, k=count))

    @cached_property
    def _common_words(self):
        return [word for word in " ".join(topics.values()).split() if word.isalpha()]


def environment(**changes):
    """With cached bytecode, as an installed package has."""
    return os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | changes


def python(*arguments, executable=sys.executable, **variables):
    done = subprocess.run(
        [executable, *map(str, arguments)], input=b"", capture_output=True, env=environment(**variables)
    )
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return done.stdout


def command(*arguments, **variables):
    return python("-m", "pronk", *arguments, **variables)
