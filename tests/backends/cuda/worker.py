"""Triton chooses between interpreting and compiling when it is imported, so each gets a process of its own."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from multiprocessing import get_context
from unittest.mock import patch

from tests.backends import conformance
from tests.backends.common.gpu.cases import ALL_CASES

_LARGE_VOCABULARIES = ("shortlisted rows", "nan stays in its own request")


def start(interpret):
    return ProcessPoolExecutor(1, get_context("spawn"), _set_up, (interpret,))


def _set_up(interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    if interpret:
        _hurry_the_interpreter()


def _hurry_the_interpreter():
    """It patches the language again at every call of a helper, and works out overflow checks that it never makes."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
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
    from pronk.backends.cuda.driver import Interpreter
    from pronk.backends.cuda.runner import CudaRunner

    defaults = {"lengths": (13,), "chunks": (12, 1)} if shorten else {}
    exact = 0.002 if name == "F16" else conformance.EXACT  # tensor cores round the activations to float16 too
    few_rows = 0 if name in _LARGE_VOCABULARIES else Interpreter.few_rows  # blocks of rows make fewer programs
    with (
        patch.dict(conformance.agrees.__kwdefaults__, defaults),
        patch.object(conformance, "EXACT", exact),
        patch.object(Interpreter, "few_rows", few_rows),
    ):
        ALL_CASES[name](CudaRunner)


def call(name, *args, **kwargs):
    """A function of a module here that imports Triton, which the test's own process must not."""
    module, function = name.split(".")
    return getattr(import_module(f"tests.backends.cuda.{module}"), function)(*args, **kwargs)
