"""GGUF files to time, made on first use in pronk's cache folder: python -m benchmarks.models 1b-q4_k_m

135m and 360m are the trained SmolLM2 models. The others have a real model's shape and random weights, which are
good for timing and meaningless for quality. All have a tied embedding.
"""

import sys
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

# Width, feed-forward width, layers, heads, KV heads.
SHAPES = {
    "15m": (288, 768, 6, 6, 6),  # llama2.c's stories
    "110m": (768, 2048, 12, 12, 12),
    "1b": (2048, 5632, 22, 32, 4),  # TinyLlama
    "3b": (3072, 8192, 28, 24, 8),  # Llama 3.2
    "7b": (4096, 11008, 32, 32, 32),  # Llama 2
}
_DISTINCT_ROWS = 509


def model_file(name):
    """The path of SIZE-MIX, or `name` itself if that is a file."""
    if Path(name).is_file():
        return Path(name)
    size, mix = name.lower().split("-", 1)
    path = cache_directory() / "benchmarks" / f"{size}-{mix}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if size in SHAPES:
            checkpoint = _random_checkpoint(size)
            write_gguf(checkpoint, _in_formats(checkpoint.decoder, mix), path, mix=mix)
        else:
            checkpoint = open_checkpoint(smollm2(size.upper()))
            write_gguf(checkpoint, quantize(checkpoint.decoder, to=mix), path, mix=mix)
    return path


@cache
def _random_rows(form, n_columns):
    floats = Tensor.from_floats("random", np.random.default_rng(0).normal(0, 0.02, (_DISTINCT_ROWS, n_columns)))
    return (floats if form is F32 else convert(floats, form)).read(0, _DISTINCT_ROWS)


def _random_tensor(name, shape, form=F32):
    if len(shape) == 1:
        return Tensor.from_floats(name, np.ones(shape))
    skip = sum(name.encode()) * 31

    def read(start, stop):
        return _random_rows(form, shape[1])[(np.arange(start, stop) + skip) % _DISTINCT_ROWS]

    return Tensor(name, form, shape, read)


def _random_checkpoint(size):
    width, inner, n_layers, n_heads, n_kv_heads = SHAPES[size]
    is_story = size.endswith("m")
    like = open_checkpoint(smollm2(), tokenizer=data("llama2c-tokenizer/tokenizer.model") if is_story else None)
    vocab_size, kv_width = 32000 if is_story else like.decoder.vocab_size, width // n_heads * n_kv_heads
    raw = {
        **like.metadata,
        **{"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": n_layers, "vocab_size": vocab_size},
        **{"num_attention_heads": n_heads, "num_key_value_heads": n_kv_heads, "max_position_embeddings": 32768},
    }
    layer = {
        **{"input_layernorm": (width,), "post_attention_layernorm": (width,), "mlp.down_proj": (width, inner)},
        **{f"self_attn.{x}_proj": (width if x in "qo" else kv_width, width) for x in "qkvo"},
        **{f"mlp.{x}_proj": (inner, width) for x in ("gate", "up")},
    }
    shapes = {f"layers.{n}.{name}": shape for n in range(n_layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (vocab_size, width), "norm": (width,)}
    tensors = {f"model.{name}.weight": _random_tensor(name, shape) for name, shape in shapes.items()}
    architecture, config = configs.from_hugging_face(raw, size)
    return replace(like, name=size, config=config, decoder=assemble(architecture, config, tensors, size, gguf=False))


def _in_formats(decoder, mix):
    choices, made = choose_formats(decoder, to=mix), cache(_random_tensor)

    def change(linear):
        return replace(linear, weight=made(linear.weight.name, linear.weight.shape, choices[linear].actual))

    return rewrite(decoder, Linear, change)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(model_file(argument))
