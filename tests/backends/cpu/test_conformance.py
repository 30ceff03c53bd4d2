"""The conformance suite on every instruction set of this processor's family."""

from functools import partial

import pytest

from pronk.backends.cpu.runner import CpuRunner
from pronk.quant.formats import BF16, F16
from tests.backends import conformance
from tests.backends.builders import Design
from tests.jit.instruction_sets import each_isa  # noqa: F401

_LONG = Design((F16,), n_heads=3, n_kv_heads=1, head_size=48, windows=(None, 269))
_IN_16_BITS = partial(conformance.agrees, kv_type=None, tolerance=0.003)
CASES = conformance.CASES | {
    "BF16 past a chunk": partial(_IN_16_BITS, Design((BF16,), 262, 514, n_layers=1, tied=True)),
    "default cache": partial(_IN_16_BITS, _LONG, lengths=(600,), chunks=(128, 125, 1, 1, 1, 40, 3)),
    "default cache, odd heads": partial(_IN_16_BITS, Design((F16,), head_size=6, n_layers=1, gemma=True)),
}


@pytest.mark.parametrize("case", CASES)
def test_conformance(each_isa, case):  # noqa: F811
    CASES[case](CpuRunner)
