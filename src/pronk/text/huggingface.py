"""Hugging Face's tokenizer.json, and the files beside it that name special tokens and chat templates."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pronk.errors import Error, ModelFileError, UnsupportedError
from pronk.text.vocabulary import (
    BYTE,
    BYTE_PIECE,
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Prefix,
    Spec,
    Vocabulary,
)

MAX_VOCAB_SIZE = 1 << 22
_PREFIXES = {"always": Prefix.ALWAYS, "first": Prefix.FIRST, "never": Prefix.NEVER}
_CHARACTER_NORMALIZERS = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")
_SPLITTERS = ("ByteLevel", "Split", "Digits", "Punctuation")
_ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")


@contextmanager
def _reading(name: object) -> Iterator[None]:
    """JSON of the wrong shape fails in many ways, which all mean the same to the user."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise ModelFileError(f"{name}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelFileError(f"{name}: cut short or damaged: {cause}") from None


def read_tokenizer_json(data: bytes, name: str) -> Vocabulary:
    with _reading(name):
        spec = json.loads(data)
        model = spec["model"]
        if (model_type := model.get("type", "BPE")) != "BPE":
            raise UnsupportedError(f"{name}: {model_type!r} tokenizers are not supported, only BPE")
        for option in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
            if model.get(option):
                raise UnsupportedError(f"{name}: BPE with {option} is not supported")
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        vocabulary = Vocabulary(name, [], [], merges=merges, whole_words=bool(model.get("ignore_merges")))
        _read_pipeline(vocabulary, spec)

        ids = model["vocab"]
        _grow(vocabulary, min(ids.values()), max(ids.values()))
        for piece, token in ids.items():
            vocabulary.pieces[token], vocabulary.kinds[token] = piece, NORMAL
        if model.get("byte_fallback"):
            for token in (ids[piece] for piece in filter(BYTE_PIECE.fullmatch, ids)):
                vocabulary.kinds[token] = BYTE
        for added in spec.get("added_tokens") or ():
            _add_token(vocabulary, added["id"], added)
        if (token := ids.get(model.get("unk_token"))) is not None and not vocabulary.byte_level:
            vocabulary.roles["unk"], vocabulary.kinds[token] = token, UNKNOWN
        "".join(vocabulary.pieces).encode()  # JSON can spell lone surrogates

        for step in _steps(spec.get("post_processor"), "processors"):
            if step["type"] == "TemplateProcessing" and (first := step["single"][0].get("SpecialToken")):
                vocabulary.roles["bos"], vocabulary.adds_bos = vocabulary.pieces.index(first["id"]), True
        return vocabulary


def _steps(spec: Spec | None, key: str) -> list[Spec]:
    if spec is None:
        return []
    return [step for inner in spec[key] for step in _steps(inner, key)] if spec["type"] == "Sequence" else [spec]


def _read_pipeline(vocabulary: Vocabulary, spec: Spec) -> None:
    """Take SentencePiece's handling of spaces out of the pipeline: the tokenizer does that for every source."""
    normalizers, splitters, marks_spaces = [], [], False
    for step in _steps(spec.get("normalizer"), "normalizers"):
        if step == {"type": "Prepend", "prepend": SPACE}:
            vocabulary.prefix = Prefix.ALWAYS
        elif step["type"] in _CHARACTER_NORMALIZERS:
            normalizers.append(step)
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
            marks_spaces = True
        else:
            raise UnsupportedError(f"{vocabulary.name}: the {step['type']!r} normalizer is not supported")
    for step in _steps(spec.get("pre_tokenizer"), "pretokenizers"):
        if step["type"] == "Metaspace":
            scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            vocabulary.prefix, vocabulary.doubles_space, marks_spaces = _PREFIXES[scheme], False, True
            splitters.append(
                {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "never", "split": step.get("split", True)}
            )
        elif step["type"] in _SPLITTERS:
            vocabulary.byte_level |= step["type"] == "ByteLevel"
            splitters.append(step)
        else:
            raise UnsupportedError(f"{vocabulary.name}: the {step['type']!r} pre-tokenizer is not supported")
    if marks_spaces == vocabulary.byte_level:
        raise UnsupportedError(f"{vocabulary.name}: only byte-level and SentencePiece-style BPE are supported")
    vocabulary.normalizer = {"type": "Sequence", "normalizers": normalizers} if normalizers else None
    vocabulary.pre_tokenizer = {"type": "Sequence", "pretokenizers": splitters} if splitters else None


def _grow(vocabulary: Vocabulary, lowest: int, highest: int) -> None:
    if lowest < 0 or highest >= MAX_VOCAB_SIZE:
        raise ValueError(f"token ids must be from 0 to {MAX_VOCAB_SIZE - 1:,}")
    missing = highest + 1 - len(vocabulary.pieces)
    vocabulary.pieces += [""] * missing
    vocabulary.kinds += [UNUSED] * missing
    if vocabulary.merges is None:
        vocabulary.scores += [0.0] * missing


def _add_token(vocabulary: Vocabulary, token: int, added: Spec) -> None:
    _grow(vocabulary, token, token)
    added["content"].encode()  # must be text
    vocabulary.pieces[token] = added["content"]
    if vocabulary.kinds[token] not in (UNKNOWN, CONTROL, BYTE):
        vocabulary.kinds[token] = CONTROL if added.get("special") else USER_DEFINED
    if added.get("lstrip"):
        vocabulary.strips_left.add(token)
    if added.get("rstrip"):
        vocabulary.strips_right.add(token)


def _read_object(path: Path) -> dict[str, Any]:
    with _reading(path):
        return dict(json.loads(path.read_bytes()).items()) if path.exists() else {}


def apply_config(vocabulary: Vocabulary, folder: Path) -> None:
    """Add what the folder's other files say."""
    config = _read_object(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # as in transformers, the newer file makes the older two obsolete
        config |= _read_object(folder / "special_tokens_map.json")
        with _reading(folder / "added_tokens.json"):
            for content, token in _read_object(folder / "added_tokens.json").items():
                _add_token(vocabulary, token, {"content": content})
    with _reading(folder / "tokenizer_config.json"):
        for token, added in config.get("added_tokens_decoder", {}).items():
            _add_token(vocabulary, int(token), added)
        ids = dict(zip(vocabulary.pieces, range(len(vocabulary.pieces)), strict=True))
        for role in _ROLES:
            if (token := _mark_special(vocabulary, ids, config.get(f"{role}_token"))) is not None:
                vocabulary.roles[role] = token
        for key in ("additional_special_tokens", "extra_special_tokens"):
            entries = config.get(key) or []
            for entry in entries.values() if isinstance(entries, dict) else entries:
                _mark_special(vocabulary, ids, entry)
        if config.get("add_bos_token") is not None:
            vocabulary.adds_bos = bool(config["add_bos_token"])
        if not vocabulary.byte_level and config.get("add_prefix_space") is False:
            vocabulary.prefix = Prefix.NEVER
        elif vocabulary.prefix is Prefix.ALWAYS and config.get("legacy") is False:
            vocabulary.prefix, vocabulary.doubles_space = Prefix.FIRST, False
    with _reading(f"the chat template in {folder}"):
        vocabulary.chat_templates = _chat_templates(folder, config)


def _mark_special(vocabulary: Vocabulary, ids: dict[str, int], entry: str | Spec | None) -> int | None:
    spelling = entry["content"] if isinstance(entry, dict) else entry
    if not spelling or (token := ids.get(spelling)) is None:
        return None
    if vocabulary.kinds[token] == USER_DEFINED:
        vocabulary.kinds[token] = CONTROL
    return token


def _chat_templates(folder: Path, config: Spec) -> dict[str, str]:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
    listed = config.get("chat_template") or _read_object(folder / "chat_template.json").get("chat_template") or []
    templates = {"default": listed} if isinstance(listed, str) else {each["name"]: each["template"] for each in listed}
    if not all(isinstance(template, str) for template in templates.values()):
        raise TypeError("a template must be text")
    return templates
