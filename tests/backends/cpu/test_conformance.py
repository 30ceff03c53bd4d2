"""The conformance suite on every instruction set that this processor runs, and on the others' traces."""

import pytest

from pronk.backends.cpu.runner import CpuRunner
from tests.backends.conformance import CASES
from tests.jit.instruction_sets import each_isa  # noqa: F401


@pytest.mark.parametrize("case", CASES)
def test_conformance(each_isa, case):  # noqa: F811
    CASES[case](CpuRunner)
