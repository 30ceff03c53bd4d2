"""A quantized StarCoder2, split between WebGPU and the CPU, agrees with the CPU alone."""

from importlib.util import find_spec

import pytest

import pronk
from pronk.api.placement import gpus
from tests.backends.conformance import EIGHT_BIT, assert_close
from tests.model.adapters.peft_models import lora, xlora
from tests.model.adapters.test_anymoe import experts_of, write_config, write_gates
from tests.shared import require
from tests.tiny import tiny_model

TOKENS = list(range(5, 33))  # past the window


@pytest.mark.parametrize("kind", ["lora", "xlora", "anymoe"])
def test_a_split_model_agrees_with_the_whole(kind, tmp_path):
    base, chosen = tiny_model("starcoder2").path, {"adapter": "a"} if kind == "lora" else {}
    if kind == "anymoe":
        write_gates(tmp_path, 3, forced=2)
        options = {"anymoe": write_config(tmp_path, "starcoder2", [each.path for each in experts_of("starcoder2")])}
    else:
        options = {"adapters": {"a": lora("starcoder2").path}} if chosen else {"xlora": xlora("starcoder2").path}
    require(find_spec("wgpu") and gpus("webgpu"), "needs the webgpu extra, and a GPU or mesa-vulkan-drivers")
    whole = pronk.load(base, quantize="q8_0", device="cpu", **options).logits(TOKENS, **chosen)
    split = pronk.load(base, quantize="q8_0", device_layers="webgpu:1,cpu", **options)
    assert_close(split.logits(TOKENS, **chosen), whole, EIGHT_BIT)
    for count in (1, 3):  # which have their own kernels
        assert_close(split.logits(TOKENS[:count], **chosen), whole[:count], EIGHT_BIT)
    with pytest.raises(AssertionError):
        assert_close(pronk.load(base, quantize="q8_0", device="cpu").logits(TOKENS), whole, EIGHT_BIT)
