"""Where published files depart from the plain form of a text model, and how they are brought back to it."""

import re
from collections.abc import Mapping
from typing import Any

from pronk.model import rope
from pronk.quant.tensor import Tensor

_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|(v|mm)\.")  # Hugging Face's names, or GGUF's
_OLLAMA_BASES = {"gemma3.rope.global.freq_base": rope.THETA, "gemma3.rope.local.freq_base": rope.LOCAL_THETA}
# llama.cpp's converter calls it a Llama and drops its window. Later Mistrals, which have none, have another RoPE base.
_MISTRAL_V01 = {
    **{"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336, "attention.head_count_kv": 8},
    **{"context_length": 32768, "rope.freq_base": 10000.0, "expert_count": None},
}


def text_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that a text-only model gives them, without a vision tower or RoPE's tables."""
    return {
        name.replace("language_model.", "", 1): tensor
        for name, tensor in tensors.items()
        if not (_VISION.match(name) or name in rope.TENSORS or name.endswith("rotary_emb.inv_freq"))
    }


def corrected_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Put back what converters drop. Ollama's Gemma 3 files are corrected as Ollama itself does on loading them."""
    fixed = {f"gemma3.{key.gguf}": metadata[name] for name, key in _OLLAMA_BASES.items() if name in metadata}
    if "gemma3.vision.block_count" in metadata:  # 4B and larger, which all stretch RoPE, though these files omit it
        fixed["gemma3.rope.scaling.factor"] = 8.0
    numbers = {key.removeprefix("llama."): value for key, value in metadata.items() if isinstance(value, int | float)}
    if all(numbers.get(key) == value for key, value in _MISTRAL_V01.items()):
        fixed["llama.attention.sliding_window"] = 4096
    fixed |= metadata
    if "gemma3.rope.global.freq_base" in metadata:  # the converter that wrote this key also wrote Gemma 2's cap
        fixed.pop("gemma3.final_logit_softcapping", None)
    return fixed
