"""Models to time, made on first use in pronk's cache folder: python -m benchmarks.models 1b-q4_k_m

135m and 360m are the trained SmolLM2 models. The others have a real model's shape and random weights, which are
good for timing and meaningless for quality. The kernels were tuned on `SHAPES`, and never on `FAMILIES`.
"""

import json
import random
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from pronk.jit.cache import cache_directory
from pronk.model import config as configs
from pronk.model.checkpoint import open_checkpoint
from pronk.model.export import write_gguf
from pronk.model.parts import Linear, rewrite
from pronk.model.quantize import choose_formats, quantize
from pronk.model.weights import assemble
from pronk.quant.encode import convert
from pronk.quant.formats import F32
from pronk.quant.tensor import Tensor
from tests.shared import data, smollm2

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "15m": (288, 768, 6, 6, 6),  # llama2.c's stories
    "110m": (768, 2048, 12, 12, 12),
    "1b": (2048, 5632, 22, 32, 4),  # TinyLlama
    "3b": (3072, 8192, 28, 24, 8),  # Llama 3.2
    "7b": (4096, 11008, 32, 32, 32),  # Llama 2
}
# The same sizes, then the rest of config.json. Unless it says otherwise, the vocabulary is SmolLM2's, and tied.
FAMILIES = {
    "qwen2": ((896, 4864, 24, 14, 2), {"model_type": "qwen2", "vocab_size": 151936}),  # Qwen2.5 0.5B
    "llama3": ((2048, 8192, 16, 32, 8), {"vocab_size": 128256}),  # Llama 3.2 1B
    "gemma3": (
        (640, 2048, 18, 4, 1),
        {"model_type": "gemma3_text", "vocab_size": 262144, "sliding_window": 512},
    ),  # 270M
    "starcoder2": ((3072, 12288, 4, 24, 2), {"model_type": "starcoder2"}),  # 4 layers of the 3B
    "qwen3": ((1024, 3072, 4, 16, 8), {"model_type": "qwen3", "head_dim": 128}),  # 4 layers of the 0.6B
    "qwen3moe": (  # 3 layers of the 30B-A3B: 8 of 128 experts
        (2048, 6144, 3, 32, 4),
        {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True, "tie_word_embeddings": False},
    ),
}


def cached(name, make):
    """The path of a file or folder in the cache. `make(path)` writes it the first time."""
    path = cache_directory() / "benchmarks" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            make(Path(folder, name))
            Path(folder, name).rename(path)
    return path


def model_file(name):
    """The GGUF file of SIZE-MIX, or `name` itself if that is a file."""
    if Path(name).is_file():
        return Path(name)
    size, mix = name.lower().split("-", 1)

    def make(path):
        if size in SHAPES or size in FAMILIES:
            checkpoint = _random_checkpoint(size)
            write_gguf(checkpoint, _in_formats(checkpoint.decoder, mix), path, mix=mix)
        else:
            checkpoint = open_checkpoint(smollm2(size.upper()))
            write_gguf(checkpoint, quantize(checkpoint.decoder, to=mix), path, mix=mix)

    return cached(f"{size}-{mix}.gguf", make)


def model_folder(family):
    """As Hugging Face keeps it, in BF16."""

    def make(folder):
        import torch
        from safetensors.torch import save_file

        shutil.copytree(tokenizer_folder(family), folder)
        raw = _raw_config(family)
        classes = {"architectures": [f"{raw['model_type'].title()}ForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(raw | classes))
        tensors = _random_tensors(*configs.from_hugging_face(raw, family))
        weights = {name: torch.tensor(tensor.to_floats()).bfloat16() for name, tensor in tensors.items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return cached(family, make)


def tokenizer_folder(family):
    """SmolLM2's tokenizer, with made-up merges up to the family's size, so that it costs as much to load."""

    def make(folder):
        whole, rng = json.loads((smollm2() / "tokenizer.json").read_bytes()), random.Random(0)
        vocabulary, merges = whole["model"]["vocab"], whole["model"]["merges"]
        words = [piece for piece in vocabulary if piece.isalpha() and len(piece) < 7]
        endings, size = [word for word in words if word.isascii()], _raw_config(family)["vocab_size"]
        while len(vocabulary) < size:
            if "".join(pair := (rng.choice(words), rng.choice(endings))) not in vocabulary:
                vocabulary["".join(pair)] = len(vocabulary)
                merges.append(" ".join(pair))
        folder.mkdir()
        (folder / "tokenizer.json").write_text(json.dumps(whole))
        shutil.copy(smollm2() / "tokenizer_config.json", folder)

    return cached(f"{family}-tokenizer", make)


def llama2c_file():
    """A checkpoint in the shape of stories42M, with its tokenizer beside it."""

    def make(folder):
        header = width, inner, n_layers, n_heads, _, vocab_size, context = 512, 1376, 8, 8, 8, 32000, 1024
        n_values = width * (vocab_size + n_layers * (4 * width + 3 * inner + 2) + 1) + context * width // n_heads
        values = np.random.default_rng(0).normal(0, 0.02, n_values).astype("<f4")
        folder.mkdir()
        (folder / "model.bin").write_bytes(np.array(header, "<i4").tobytes() + values.tobytes())
        shutil.copy(data("llama2c-tokenizer/tokenizer-current.bin"), folder / "tokenizer.bin")

    return cached("llama2c", make) / "model.bin"


@cache
def _random_rows(form, n_rows, n_columns):
    floats = Tensor.from_floats("random", np.random.default_rng(0).normal(0, 0.02, (n_rows, n_columns)))
    return (floats if form is F32 else convert(floats, form)).read(0, n_rows)


def _random_tensor(name, shape, form=F32):
    """A few distinct rows, repeated. A large vocabulary has more, so that few of its logits tie."""
    skip, n_distinct = sum(name.encode()) * 31, 509 if shape[0] < 100_000 else 32749

    def read(start, stop):
        return _random_rows(form, n_distinct, shape[1])[(np.arange(start, stop) + skip) % n_distinct]

    return Tensor(name, form, shape, read)


def _raw_config(size):
    sizes, rest = FAMILIES.get(size) or (SHAPES[size], {"vocab_size": 32000} if size.endswith("m") else {})
    common = {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True, "bos_token_id": 1}
    common |= {"eos_token_id": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e5, "max_position_embeddings": 32768}
    return common | dict(zip(_SIZES, sizes, strict=True)) | rest


def _random_tensors(architecture, config):
    """By their names in Hugging Face."""
    width, inner, head = config.width, config.expert_width or config.inner_width, config.head_size
    queries, keys = config.n_heads * head, config.n_kv_heads * head
    shapes = {
        **{"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)},
        **{"attn_output": (width, queries), "attn_q_norm": (head,), "attn_k_norm": (head,)},
        **{"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)},
        **dict.fromkeys(("token_embd", "output"), (config.vocab_size, width)),
        "ffn_gate_inp": (config.n_experts, width),
    }
    roles = {"model.embed_tokens": "token_embd", "model.norm": "output_norm"}
    roles |= {} if config.tied else {"lm_head": "output"}
    for layer in range(config.n_layers):
        for role, module in architecture.modules.items():
            roles |= {f"model.layers.{layer}.{module}".format(expert=n): role for n in range(config.n_experts or 1)}
    tensors = {}
    for module, role in roles.items():
        name, shape = module.removeprefix("model."), shapes.get(role, (width,))
        is_norm = len(shape) == 1
        # Random attention makes all tokens alike, which would send them all to the same few experts.
        gain = (0.02 if config.n_experts and role == "attn_norm" else 1) - architecture.norm_offset
        weight = Tensor.from_floats(name, np.full(shape, gain)) if is_norm else _random_tensor(name, shape)
        tensors[f"{module}.weight"] = weight
        if role in config.biased or (is_norm and architecture.centred_norms):
            tensors[f"{module}.bias"] = Tensor.from_floats(name, np.zeros(shape[0]))
    return tensors


def _random_checkpoint(size):
    is_story = size.endswith("m")
    like = open_checkpoint(smollm2(), tokenizer=data("llama2c-tokenizer/tokenizer.model") if is_story else None)
    architecture, config = configs.from_hugging_face(_raw_config(size), size)
    decoder = assemble(architecture, config, _random_tensors(architecture, config), size, gguf=False)
    path = tokenizer_folder(size) if size in FAMILIES else like.path
    return replace(like, name=size, path=path, architecture=architecture, config=config, decoder=decoder)


def _in_formats(decoder, mix):
    choices, made = choose_formats(decoder, to=mix), cache(_random_tensor)

    def change(linear):
        return replace(linear, weight=made(linear.weight.name, linear.weight.shape, choices[linear].actual))

    return rewrite(decoder, Linear, change)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(model_file(argument))
