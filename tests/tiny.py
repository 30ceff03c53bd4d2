"""Tiny random models of every family, made by transformers with the real ones' peculiar settings."""

import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string import ascii_lowercase
from typing import Any

WINDOW = 24  # of every model that has one
ORIGINAL_CONTEXT = 32  # of every model whose RoPE is stretched
CONTEXT = 256
VOCAB_SIZE = 320  # Qwen's embeddings are padded past it, as the real ones are
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2, which ends a reply
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    **{"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": CONTEXT},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None},
}
_STRETCHED = {"rope_theta": 1e4, "original_max_position_embeddings": ORIGINAL_CONTEXT}
_LLAMA3 = {**_STRETCHED, "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {
    **{"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75},
    **{"short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0], "long_factor": [1.1, 1.5, 2.5, 4.0, 6.0, 8.0]},
}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 16, "sliding_window": WINDOW}

# Each name's model_type and settings.
_RECIPES = {
    "llama": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "llama3": ("llama", {"tie_word_embeddings": True, "rope_parameters": _LLAMA3}),
    "llama_yarn": ("llama", {"rope_parameters": {**_STRETCHED, "rope_type": "yarn", "factor": 8.0}}),
    "starcoder2": ("starcoder2", {"sliding_window": WINDOW, "rope_theta": 999999.4375}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 8}),
    "qwen2": (
        "qwen2",
        {"vocab_size": 352, "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"vocab_size": 352, "head_dim": 32, "tie_word_embeddings": True, "rope_theta": 1e6}),
    "phi3": (
        "phi3",
        {"rope_parameters": _LONGROPE, "original_max_position_embeddings": ORIGINAL_CONTEXT, "sliding_window": WINDOW},
    ),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 6.0}),
    "gemma3": (
        "gemma3_text",
        {
            **_GEMMA,
            **{"num_hidden_layers": 3, "num_key_value_heads": 1, "sliding_window_pattern": 3},
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "head_dim": 32,
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
}
FAMILIES = tuple(_RECIPES)


@dataclass(frozen=True)
class TinyModel:
    path: Path  # a Hugging Face folder; shared, so copy it before changing it
    model: Any  # transformers' own; likewise

    def logits(self, tokens):
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()


def settings_of(name):
    """A config.json that leaves the rest to the family's defaults."""
    model_type, settings = _RECIPES[name]
    return json.loads(json.dumps({"model_type": model_type} | _COMMON | settings))  # a copy, for others to edit


def tiny_model(name, **changes):
    """Made once in a process. `changes` replace settings of its config, such as `hidden_size=256`."""
    return _make(name, json.dumps(changes, sort_keys=True))


@cache
def _make(name, changes):
    import torch
    import transformers

    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**settings_of(name) | json.loads(changes))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    _randomise(model, gain_offset=float(name.startswith("gemma")))
    path = Path(tempfile.mkdtemp(dir=_home().name)) / name
    model.save_pretrained(path)
    write_tokenizer(path)
    return TinyModel(path, model)


@cache
def _home():
    return tempfile.TemporaryDirectory(prefix="pronk-tiny-")


def _randomise(model, gain_offset):
    """Far larger than transformers' initial weights, under which a model with a feature off looks much the same."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise * 1.2 / parameter.shape[-1] ** 0.5
        else:
            parameter.data = 0.2 * noise + (0 if name.endswith("bias") else 1 - gain_offset)


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, letter) for first in "Ġte" for letter in ascii_lowercase][: VOCAB_SIZE - len(pieces)]
    pieces += ["".join(merge) for merge in merges]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{"bos_token": SPECIAL_TOKENS[1], "eos_token": SPECIAL_TOKENS[2], "chat_template": CHAT_TEMPLATE},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
