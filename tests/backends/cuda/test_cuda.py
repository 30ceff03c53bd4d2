"""The CUDA back end on a card if there is one, or else in Triton's interpreter; and its kernels, compiled."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from numpy.testing import assert_allclose

import pronk
from pronk.quant.formats import BF16, Q4_0, Q4_K, Q5_1, Q6_K, Q8_0
from tests.backends.common.gpu.cases import ALL_CASES, skip_if_slow
from tests.backends.cuda import worker
from tests.model.adapters.peft_models import lora, xlora
from tests.shared import data, require
from tests.tiny import tiny_model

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
def device(compiler, has_card, request):
    return compiler if has_card else request.getfixturevalue("interpreter")


@pytest.fixture(scope="module")
def interpreter(has_card):
    if has_card:
        pytest.skip("a real card takes its place")
    with worker.start(interpret=True) as process:
        yield process


def run(process, name, *args, **kwargs):
    return process.submit(worker.call, name, *args, **kwargs).result()


@pytest.mark.parametrize("case", ALL_CASES)
def test_case(device, has_card, case):
    skip_if_slow(case, not has_card, _ALSO_SLOW)
    device.submit(worker.run_case, case, shorten=not has_card).result()


def test_a_trained_model_agrees_with_the_cpu(device):
    path, tokens = data("stories260K/stories260K.bin"), [1, 403, 407, 261, 378]
    logits = run(device, "uses.logits", path, tokens, device="cuda")
    assert_allclose(logits, pronk.load(path, device="cpu").logits(tokens), atol=1e-3)


@pytest.mark.parametrize("feature", ["prefix_cache_and_batching", "speculation", "constraints"])
def test_the_engine_runs_there(device, feature):
    run(device, f"uses.{feature}", tiny_model("llama3", num_hidden_layers=1).path)


@pytest.mark.parametrize("kind", ["lora", "xlora", "experts"])
def test_a_model_split_with_the_cpu_agrees_with_the_whole(device, kind):
    path, tokens = tiny_model("mixtral" if kind == "experts" else "starcoder2").path, [5, 6, 7]
    options, chosen = {"xlora": xlora("starcoder2").path} if kind == "xlora" else {}, {}
    if kind == "lora":
        options, chosen = {"adapters": {"a": lora("starcoder2").path}}, {"adapter": "a"}
    logits = run(device, "uses.logits", path, tokens, device_layers="cuda:0:1,cpu", **options, **chosen)
    assert_allclose(logits, pronk.load(path, device="cpu", **options).logits(tokens, **chosen), atol=1e-3)


@pytest.mark.parametrize(("form", "n_rows"), [(BF16, 20), (BF16, 130), (Q5_1, 20), (Q4_0, 40), (Q8_0, 130)], ids=str)
def test_the_blocks_of_large_products(device, form, n_rows):
    run(device, "uses.gated_product", form, n_rows)


@pytest.mark.parametrize("form", [BF16, Q4_0, Q4_K, Q6_K, Q8_0], ids=str)
def test_a_layer_of_real_size(device, has_card, form):
    if not has_card:
        pytest.skip("needs a card")
    run(device, "uses.a_layer_of_real_size", form)


@pytest.mark.parametrize(
    "rule",
    [
        "graphs_are_replayed_and_dropped_when_the_cache_grows",
        "graphs_are_dropped_when_adapters_move",
        "a_lesser_card_gets_fewer_stages_and_no_overlap",
        "failures_say_what_to_do",
    ],
)
def test_the_driver_on_mock_cards(interpreter, rule):
    run(interpreter, f"mock_card.{rule}")


def test_layers_on_two_mock_cards_and_the_cpu(interpreter):
    path, tokens = tiny_model("llama3", num_hidden_layers=3).path, [5, 6, 7]
    logits = run(interpreter, "mock_card.logits_on_two_cards", path, tokens)
    assert_allclose(logits, pronk.load(path, device="cpu").logits(tokens), atol=1e-3)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits_the_card(compiler, capability):
    run(compiler, "ahead_of_time.check", capability)


def test_one_token_takes_few_instructions_for_each_weight(compiler):
    run(compiler, "ahead_of_time.check_instructions_per_weight")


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
