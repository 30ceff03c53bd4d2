"""Triton chooses between interpreting and compiling when it is imported, so each gets a process of its own."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import pronk
from tests.backends import conformance
from tests.backends.common.gpu.cases import ALL_CASES


def start(interpret):
    return ProcessPoolExecutor(1, get_context("spawn"), _set_up, (interpret,))


def _set_up(interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    if interpret:
        _patch_the_language_once()


def _patch_the_language_once():
    """The interpreter redoes that at every call of a helper, which takes half of its time."""
    from triton.runtime.interpreter import InterpretedFunction

    first_call, seen = InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self.fn in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self.fn)
        return first_call(self, *args, **kwargs)

    InterpretedFunction.__call__ = call


def count_cards():
    from pronk.backends.cuda.devices import list_devices

    return len(list_devices())


def run_case(name, shorten):
    from pronk.backends.cuda.runner import CudaRunner

    defaults = {"lengths": (13,), "chunks": (12, 1)} if shorten else {}
    exact = 0.002 if name == "F16" else conformance.EXACT  # tensor cores round the activations to float16 too
    with patch.dict(conformance.agrees.__kwdefaults__, defaults), patch.object(conformance, "EXACT", exact):
        ALL_CASES[name](CudaRunner)


def logits(path, tokens, **options):
    return pronk.load(path, device="cuda", **options).logits(tokens)


def check_compilation(capability):
    from tests.backends.cuda.ahead_of_time import check

    check(capability)
