import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pronk.errors import ModelFileError, OptionError
from pronk.model.mixes import MIXES, find_mix
from pronk.model.parts import (
    Activation,
    Attention,
    Decoder,
    FeedForward,
    Heads,
    Layer,
    Linear,
    Mixture,
    Norm,
    find,
    rewrite,
)
from pronk.model.quantize import WIDENED, choose_formats, load_importance, place, quantize
from pronk.model.topology import read_topology
from pronk.quant import formats as f
from pronk.quant.encode import convert
from pronk.quant.tensor import Tensor

MODULES = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{"attn_output": "self_attn.o_proj", "ffn_gate_inp": "mlp.gate"},
}


def build(n_layers=2, width=256, inner=512, tied=True, n_experts=0, n_kv_heads=1, fused=False):
    """Only formats and row lengths matter here, so every matrix has four rows."""
    random = np.random.default_rng(0)

    def linear(role, layer, columns, expert=None, module=None):
        if module is None:
            part = "self_attn.qkv_proj" if fused and role in ("attn_q", "attn_k", "attn_v") else MODULES[role]
            module = f"model.layers.{layer}.{part if expert is None else part.replace('.', f'.experts.{expert}.')}"
        weight = Tensor.from_floats(f"{module}.weight", random.normal(size=(4, columns)))
        return Linear(role, layer, module, weight, expert=expert)

    def dense(n, expert=None):
        sizes = {"ffn_gate": width, "ffn_up": width, "ffn_down": inner}
        return FeedForward(Activation.SILU, *(linear(role, n, columns, expert) for role, columns in sizes.items()))

    def layer(n):
        projections = (linear(role, n, width) for role in ("attn_q", "attn_k", "attn_v", "attn_output"))
        mixture = Mixture(linear("ffn_gate_inp", n, width), tuple(dense(n, e) for e in range(n_experts)), 2, True)
        attention = Attention(Heads(4, n_kv_heads, 1, 1.0), *projections, None)
        return Layer(norm, attention, norm, mixture if n_experts else dense(n))

    norm = Norm(Tensor.from_floats("norm", np.ones(width)), 1e-5)
    table, head = (
        linear("token_embd", None, width, None, "model.embed_tokens"),
        linear("output", None, width, None, "lm_head"),
    )
    return Decoder(
        table, tuple(map(layer, range(n_layers))), norm, replace(head, weight=table.weight) if tied else head, 64
    )


def formats(decoder, role):
    return [linear.weight.format for linear in find(decoder, Linear) if linear.role == role]


def topology(tmp_path, text):
    (tmp_path / "topology.yml").write_text(text)
    return read_topology(tmp_path / "topology.yml")


@pytest.mark.parametrize("name", ["q4_k", "Q4K", "Q4_K", " q4-k ", "4"])
def test_names_in_any_spelling(name):
    assert find_mix(name) is MIXES["q4_k"]


def test_an_unknown_name_lists_the_valid_ones():
    with pytest.raises(OptionError, match=r"'afq4'; choose from f32, .*q4_k_m.*iq4_xs"):
        quantize(build(), to="afq4")


def test_file_types_are_ggufs():
    for name, mix in MIXES.items():
        stored = gguf.LlamaFileType(mix.file_type).name.lower().partition("_")[2]
        assert stored in (name, f"{name}_s", f"{name}_moe")


def test_q4_k_m_spends_more_bits_on_the_ends_and_every_third_layer():
    decoder = quantize(build(32, tied=False), to="q4_k_m")
    chosen = [0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31]
    for role in ("attn_v", "ffn_down"):
        assert formats(decoder, role) == [f.Q6_K if n in chosen else f.Q4_K for n in range(32)]
    assert set(formats(decoder, "attn_q") + formats(decoder, "ffn_up") + formats(decoder, "token_embd")) == {f.Q4_K}
    assert formats(decoder, "output") == [f.Q6_K]


@pytest.mark.parametrize(
    ("to", "shape", "role", "expected"),
    [
        ("q4_k", {}, "attn_v", f.Q4_K),
        ("q2_k", {"n_kv_heads": 1}, "attn_v", f.Q4_K),
        ("q2_k", {"n_kv_heads": 2}, "attn_v", f.Q3_K),
        ("q3_k_l", {}, "ffn_down", f.Q5_K),
        ("q3_k_s", {"n_layers": 80}, "attn_v", f.Q5_K),
        ("q4_k_m", {"fused": True}, "attn_k", f.Q5_K),
        ("q4_k_m", {"n_experts": 8}, "attn_k", f.Q8_0),
        ("q4_k_m", {"n_experts": 8}, "ffn_gate_inp", f.F32),
        ("q8_0", {}, "output", f.Q8_0),
        ("bf16", {}, "token_embd", f.BF16),
    ],
)
def test_mix_rules(to, shape, role, expected):
    assert set(formats(quantize(build(**shape), to=to), role)) == {expected}


@pytest.mark.parametrize(
    ("to", "width", "actual"),
    [("q2_k", 96, f.IQ4_NL), ("q4_k", 96, f.Q5_0), ("q5_k", 96, f.Q5_1), ("q6_k", 96, f.Q8_0), ("q4_k", 172, f.F16)],
)
def test_short_rows_fall_back_and_say_so(to, width, actual):
    decoder = build(width=width)
    choices, layer = choose_formats(decoder, to=to), decoder.layers[0]
    up = choices[layer.feed_forward.up]
    assert (up.wanted, up.actual, up.is_fallback) == (MIXES[to].base, actual, True)
    assert not choices[layer.feed_forward.down].is_fallback
    assert formats(quantize(decoder, to=to), "ffn_up") == [actual] * 2


def test_a_tied_head_stays_one_tensor_and_takes_the_heads_importance():
    decoder, importance = build(), np.arange(1, 257, dtype=np.float32) ** 2
    result = quantize(decoder, to="q4_0", importance={place(decoder.head): importance})
    assert result.head.weight is result.embedding.weight
    assert_array_equal(
        result.head.weight.read(0, 4), convert(decoder.head.weight, f.Q6_K, importance=importance).read(0, 4)
    )
    assert result.final_norm.gain is decoder.final_norm.gain


def test_what_is_already_right_is_untouched():
    once = quantize(build(), to="q4_k_m")
    assert quantize(once, to="q4_k_m") is once
    assert quantize(once, to=None) is once


def test_every_format_without_a_kernel_is_widened():
    plain = [form for form in f.FORMATS.values() if type(form) is f.WeightFormat]
    for form in plain:
        decoder = rewrite(build(), Linear, lambda x, form=form: replace(x, weight=replace(x.weight, format=form)))
        assert {linear.weight.format for linear in find(quantize(decoder, to=None), Linear)} == {WIDENED[form]}
    assert all(isinstance(form, f.BlockFormat) for form in WIDENED.values())


def test_a_topology_overrides_the_mix_or_stands_alone(tmp_path):
    rules = topology(tmp_path, "1-3:\n  isq: Q3K\n/lm_head/:\n  isq: q8_0\n")
    mixed, alone = (quantize(build(4), to=to, topology=rules) for to in ("q5_0", None))
    assert formats(mixed, "ffn_up") == [f.Q5_0, f.Q3_K, f.Q3_K, f.Q5_0]
    assert formats(alone, "ffn_up") == [f.F32, f.Q3_K, f.Q3_K, f.F32]
    assert alone.embedding.weight is alone.head.weight
    assert alone.head.weight.format is f.Q8_0


def test_experts_stay_alike_whatever_the_topology_says(tmp_path):
    rules = topology(tmp_path, "0:\n  isq: Q3K\n/experts.1.up/:\n  isq: Q6K\n")
    decoder = quantize(build(1, n_experts=3), to=None, topology=rules)
    assert formats(decoder, "ffn_up") == [f.Q6_K] * 3
    assert formats(decoder, "ffn_gate") == [f.Q3_K] * 3


def imatrix(tmp_path, sizes):
    """Entry values count up from 0."""
    entries = (
        struct.pack(f"<i{len(name)}sii{size}f", len(name), name.encode(), 1, size, *range(size))
        for name, size in sizes.items()
    )
    (tmp_path / "m.imatrix").write_bytes(struct.pack("<i", len(sizes)) + b"".join(entries))
    return tmp_path / "m.imatrix"


def test_importance_finds_fused_stacked_and_tied_matrices_by_either_name(tmp_path):
    sizes = {"blk.0.attn_qkv.weight": 256, "blk.0.ffn_down_exps.weight": 1024, "token_embd.weight": 256}
    sizes["model.layers.0.mlp.experts.1.up_proj"] = 256
    importance = load_importance(imatrix(tmp_path, sizes), build(1, n_experts=2))
    assert {key: (values[0], len(values)) for key, values in importance.items()} == {
        **{(f"attn_{x}", 0, None): (0, 256) for x in "qkv"},
        ("ffn_down", 0, 0): (0, 512),
        ("ffn_down", 0, 1): (512, 512),
        ("ffn_up", 0, 1): (0, 256),
        ("output", None, None): (0, 256),
    }


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"blk.0.attn_q.weight": 128}, "tensor 'blk.0.attn_q.weight' needs 256 values, not 128"),
        ({"blk.2.attn_q.weight": 256}, "no tensor 'blk.2.attn_q.weight'"),
        ({"blk.0.attn_q.weight": 256}, "nothing for tensor 'model.layers.1.self_attn.q_proj.weight'"),
    ],
)
def test_importance_for_another_model_names_the_tensor(tmp_path, sizes, cause):
    with pytest.raises(ModelFileError, match=f"for another model: .*{cause}"):
        load_importance(imatrix(tmp_path, sizes), build(2))
