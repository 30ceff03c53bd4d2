"""The CUDA back end on a card if there is one, or else in Triton's interpreter; and its kernels, compiled."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from numpy.testing import assert_allclose

import pronk
from tests.backends.common.gpu.cases import ALL_CASES, skip_if_slow
from tests.backends.cuda import worker
from tests.shared import data, require

_ALSO_SLOW = ("mixed formats", "several sequences", "rows longer than a block of columns")


@pytest.fixture(scope="module")
def compiler():
    require(find_spec("triton") and find_spec("torch"), "needs the cuda extra")
    with worker.start(interpret=False) as process:
        yield process


@pytest.fixture(scope="module")
def has_card(compiler):
    return bool(compiler.submit(worker.count_cards).result())


@pytest.fixture(scope="module")
def device(compiler, has_card):
    if has_card:
        yield compiler
    else:
        with worker.start(interpret=True) as process:
            yield process


@pytest.mark.parametrize("case", ALL_CASES)
def test_case(device, has_card, case):
    skip_if_slow(case, not has_card, _ALSO_SLOW)
    device.submit(worker.run_case, case, shorten=not has_card).result()


def test_a_trained_model_agrees_with_the_cpu(device):
    path, tokens = data("stories260K/stories260K.bin"), [1, 403, 407, 261, 378]
    logits = device.submit(worker.logits, path, tokens).result()
    assert_allclose(logits, pronk.load(path, device="cpu").logits(tokens), atol=1e-3)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits_the_card(compiler, capability):
    compiler.submit(worker.check_compilation, capability).result()


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("sys.modules['triton'] = None", 'device cuda needs triton: run pip install ".[cuda]"'),
        ("import torch; torch.version.cuda = '13.0'", "install an NVIDIA driver for CUDA 13.0 or later, or use device"),
    ],
)
def test_what_is_missing_is_named(compiler, before, message):
    code = f"import sys; {before}; from pronk.backends.cuda.devices import find_device; find_device(0)"
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=hidden).stderr.splitlines()[
        -1
    ]
    assert last.startswith("pronk.errors.DeviceError") and message in last
