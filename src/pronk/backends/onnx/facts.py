"""What the files beside the graphs say: config.json, generation_config.json and genai_config.json, all optional."""

from dataclasses import dataclass
from typing import Any

from pronk.backends.onnx.layout import GENAI_CONFIG, Layout, section
from pronk.model.config import MAX_CONTEXT
from pronk.model.generation import read_end_ids, read_sampling
from pronk.model.settings import Settings

_LLAMA_CONTEXT = 2048
_LLAMA_ONNX_SAMPLING = {"temperature": 0.1, "top_k": 40}


@dataclass(frozen=True)
class Facts:
    """None stands for what no file states."""

    architecture: str | None
    n_layers: int | None
    width: int | None
    head_size: int | None
    vocab_size: int | None
    stated_context: int | None
    short_context: int | None  # LongRoPE only
    shares_buffer: bool  # the graph can write its present over its past
    has_llama_onnx_defaults: bool
    sampling: dict[str, Any]
    sources: list[Settings]

    @property
    def context(self) -> int:
        return self.stated_context or _LLAMA_CONTEXT

    def end_ids(self, vocab_size: int) -> frozenset[int]:
        return read_end_ids(self.sources, vocab_size)


def read_facts(layout: Layout) -> Facts:
    genai, config_path = layout.home / GENAI_CONFIG, layout.home / "config.json"
    config, generation = section(config_path), section(layout.home / "generation_config.json")
    sources = [section(genai, "model", "decoder"), section(genai, "model"), section(config_path, "text_config"), config]

    def size(*keys: str) -> int | None:
        return next((value for source in sources for key in keys if (value := source.get(key, int))), None)

    rope = Settings(config.table("rope_parameters") or config.table("rope_scaling"), config.where)
    original = "original_max_position_embeddings"
    context = size("context_length", "max_position_embeddings", "n_positions")
    search = section(genai, "search")
    bare = layout.is_split and not config.values and not generation.values
    return Facts(
        architecture=sources[1].get("type", str) or config.get("model_type", str),
        n_layers=size("num_hidden_layers"),
        width=size("hidden_size", "n_embd"),
        head_size=size("head_size", "head_dim"),
        vocab_size=size("vocab_size"),
        stated_context=context and min(context, MAX_CONTEXT),
        short_context=(size(original) or rope.get(original, int)) if rope.raw("long_factor") else None,
        shares_buffer=bool(search.get("past_present_share_buffer", bool)),
        has_llama_onnx_defaults=bare,
        sampling=dict(_LLAMA_ONNX_SAMPLING) if bare else read_sampling(search if search.values else generation),
        sources=[*sources, generation],
    )
