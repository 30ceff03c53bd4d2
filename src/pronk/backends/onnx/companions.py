"""The tokenizer and configs that go beside an exported graph, in Hugging Face's formats."""

import json
import shutil
from pathlib import Path
from typing import Any

from pronk.model.checkpoint import Checkpoint
from pronk.text.tokenizer import Tokenizer
from pronk.text.vocabulary import BYTE, CONTROL, SPACE, UNKNOWN, USER_DEFINED, Prefix, Spec

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_NAMED_ROLES = ("bos", "eos", "unk", "pad")


def write_companions(checkpoint: Checkpoint, out: Path) -> None:
    tokenizer, is_folder = checkpoint.load_tokenizer(), checkpoint.kind == "safetensors"
    end_ids = sorted(checkpoint.end_ids | (tokenizer.end_ids if checkpoint.kind != "llama2c" else frozenset()))
    generation = {"bos_token_id": tokenizer.bos_id, "eos_token_id": end_ids, **checkpoint.sampling}
    if checkpoint.sampling:
        generation["do_sample"] = checkpoint.sampling.get("temperature") != 0
    config = dict(checkpoint.metadata) if is_folder else _config(checkpoint)
    config["max_position_embeddings"] = checkpoint.decoder.context  # which YaRN may take past what the file states
    files: dict[str, Any] = {"config.json": config, "generation_config.json": generation}
    if is_folder and checkpoint.tokenizer_source is None:
        for name in _TOKENIZER_FILES:
            if (checkpoint.path / name).is_file():
                shutil.copyfile(checkpoint.path / name, out / name)
        for template in checkpoint.path.glob("additional_chat_templates/*.jinja"):
            (out / template.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(template, out / template.parent.name / template.name)
    else:
        files |= {"tokenizer.json": _tokenizer_json(tokenizer), "tokenizer_config.json": _tokenizer_config(tokenizer)}
    for name, content in files.items():
        (out / name).write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")


def _config(checkpoint: Checkpoint) -> Spec:
    """What a driver of the graph needs to know. The rest is in the graph."""
    config, short_context = checkpoint.config, checkpoint.decoder.short_context
    return {
        **{"model_type": checkpoint.architecture.name, "vocab_size": config.vocab_size},
        **{"hidden_size": config.width, "intermediate_size": config.inner_width, "head_dim": config.head_size},
        **{"num_attention_heads": config.n_heads, "num_key_value_heads": config.n_kv_heads},
        "num_hidden_layers": config.n_layers,
        **({"original_max_position_embeddings": short_context} if short_context else {}),
        **({"rope_scaling": _longrope(checkpoint)} if short_context else {}),
    }


def _longrope(checkpoint: Checkpoint) -> Spec:
    rope = checkpoint.config.rope
    return {"type": "longrope", "short_factor": rope.divisors, "long_factor": rope.long_divisors}


def _tokenizer_json(tokenizer: Tokenizer) -> Spec:
    vocabulary = tokenizer.vocabulary
    spec: Spec = json.loads(tokenizer.encoder.complete.to_str())  # all but spaces, added tokens and BOS
    spec["model"]["vocab"] = {piece: token for token, piece in enumerate(vocabulary.pieces) if piece}
    spec["added_tokens"] = [
        {
            **{"id": token, "content": piece, "special": kind != USER_DEFINED, "normalized": False},
            **{"lstrip": token in vocabulary.strips_left, "rstrip": token in vocabulary.strips_right},
            "single_word": False,
        }
        for token, (piece, kind) in enumerate(zip(vocabulary.pieces, vocabulary.kinds, strict=True))
        if piece and kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    if vocabulary.byte_level:
        spec["decoder"] = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    else:
        spec["model"]["byte_fallback"] = BYTE in vocabulary.kinds
        _handle_spaces(spec, vocabulary.prefix, vocabulary.doubles_space)
    if tokenizer.adds_bos:
        bos = vocabulary.pieces[vocabulary.roles["bos"]]
        first, second = (
            [{"SpecialToken": {"id": bos, "type_id": n}}, {"Sequence": {"id": "AB"[n], "type_id": n}}] for n in (0, 1)
        )
        specials = {bos: {"id": bos, "ids": [tokenizer.bos_id], "tokens": [bos]}}
        template = {"single": first, "pair": first + second, "special_tokens": specials}
        spec["post_processor"] = {"type": "TemplateProcessing", **template}
    return spec


def _handle_spaces(spec: Spec, prefix: Prefix, doubles_space: bool) -> None:
    """As SentencePiece does."""
    normalizers = [spec["normalizer"]] if spec["normalizer"] else []
    if prefix is Prefix.ALWAYS and doubles_space:
        normalizers.append({"type": "Prepend", "prepend": SPACE})
    elif prefix is not Prefix.NEVER:
        metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prefix.name.lower(), "split": False}
        splitters = [metaspace, *([spec["pre_tokenizer"]] if spec["pre_tokenizer"] else [])]
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splitters}
    normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})
    decoders: list[Spec] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefix is not Prefix.NEVER:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    spec["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    spec["decoder"] = {"type": "Sequence", "decoders": decoders}


def _tokenizer_config(tokenizer: Tokenizer) -> Spec:
    vocabulary, templates = tokenizer.vocabulary, tokenizer.chat_templates
    listed = [{"name": name, "template": template} for name, template in templates.items()]
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{f"{role}_token": vocabulary.pieces[n] for role, n in vocabulary.roles.items() if role in _NAMED_ROLES},
        **({"chat_template": templates["default"] if [*templates] == ["default"] else listed} if templates else {}),
    }
