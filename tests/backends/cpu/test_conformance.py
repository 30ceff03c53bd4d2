"""The conformance suite on every instruction set of this processor's family."""

import pytest

from pronk.backends.cpu.runner import CpuRunner
from tests.backends.conformance import CASES
from tests.jit.instruction_sets import FAMILY, each_isa  # noqa: F401

RUNS = [
    pytest.param(isa, case, id=f"{isa.name}-{case}")
    for isa in FAMILY
    for case in (["BF16", "mixed formats"] if isa.has_bfloat else CASES)  # the rest is the code of avx512
]


@pytest.mark.parametrize(("each_isa", "case"), RUNS, indirect=["each_isa"])
def test_conformance(each_isa, case):  # noqa: F811
    CASES[case](CpuRunner)
