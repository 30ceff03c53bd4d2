"""Any tokenizer as GGUF metadata."""

import numpy as np

from pronk.errors import ModelFileError, UnsupportedError
from pronk.text.encoder import pipeline
from pronk.text.gguf import NFC_KEY, ROLE_KEYS, TEMPLATE_KEY
from pronk.text.splits import SPLIT_RULES
from pronk.text.tokenizer import Tokenizer
from pronk.text.vocabulary import SPACE, UNUSED, USER_DEFINED, Prefix, Spec, Vocabulary

# Text on which all the known split rules differ. Files spell the same rule in many ways, so behaviour identifies it.
_PROBE = (
    "Hello  world's I'LL camelCase HTTPServer 1234567 x 89 a1b\n\n  \tif (a<=b) {`c`}/\r\n//d;\n"
    " e\u0301te\u0301 नमस्ते 你好，世界。カタカナ 한글abc 🦙!? $5.00 ...  \n end   "
)


def gguf_metadata(tokenizer: Tokenizer, vocab_size: int) -> dict[str, object]:
    """The `tokenizer.*` keys for a model whose embedding has `vocab_size` rows."""
    vocabulary = tokenizer.vocabulary
    padding = vocab_size - tokenizer.vocab_size
    if padding < 0 and any(token >= vocab_size for token in (*vocabulary.roles.values(), *tokenizer.end_ids)):
        raise ModelFileError(f"{vocabulary.name} has {tokenizer.vocab_size:,} tokens, but the model {vocab_size:,}")
    pieces = (vocabulary.pieces + [""] * padding)[:vocab_size]
    pieces = [piece or f"[PAD{token}]" for token, piece in enumerate(pieces)]
    kinds = (vocabulary.kinds + [UNUSED] * padding)[:vocab_size]

    keys: dict[str, object] = {}
    if vocabulary.byte_level:
        keys |= {"model": "gpt2", "pre": vocabulary.split_rule or _split_rule(vocabulary), "merges": vocabulary.merges}
    else:
        # llama.cpp looks for user-defined tokens before it replaces spaces.
        pieces = [p.replace(SPACE, " ") if kind == USER_DEFINED else p for p, kind in zip(pieces, kinds, strict=True)]
        scores = np.array((_scores(vocabulary) + [0.0] * padding)[:vocab_size], np.float32)
        keys |= {"model": "llama", "pre": "default", "scores": scores}
        keys["add_space_prefix"] = vocabulary.prefix is not Prefix.NEVER
    if normalizer := vocabulary.normalizer:
        steps = [step["type"] for step in normalizer.get("normalizers", [normalizer])]
        if steps != ["NFC"] or not vocabulary.byte_level:
            raise UnsupportedError(f"{vocabulary.name}: GGUF cannot hold the normalizer {', '.join(steps)}")
        keys[NFC_KEY] = True
    keys |= {"tokens": pieces, "token_type": np.array(kinds, np.int32), "add_bos_token": tokenizer.adds_bos}
    keys |= {key: vocabulary.roles[role] for role, key in ROLE_KEYS.items() if role in vocabulary.roles}

    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    for name, template in tokenizer.chat_templates.items():
        metadata[TEMPLATE_KEY if name == "default" else f"{TEMPLATE_KEY}.{name}"] = template
    if named := [name for name in tokenizer.chat_templates if name != "default"]:
        metadata["tokenizer.chat_templates"] = named
    return metadata


def _scores(vocabulary: Vocabulary) -> list[float]:
    """SentencePiece scores. Where the file lists merges, a piece scores by the first merge that makes it."""
    if vocabulary.merges is None:
        return vocabulary.scores
    ranks: dict[str, int] = {}
    for merge in vocabulary.merges:
        ranks.setdefault(merge.replace(" ", "", 1), len(ranks))
    return [-float(ranks.get(piece, len(ranks))) for piece in vocabulary.pieces]


def _split_rule(vocabulary: Vocabulary) -> str:
    def words(spec: Spec | None) -> object:
        return pipeline(None, spec).pre_tokenizer.pre_tokenize_str(_PROBE)

    expected = words(vocabulary.pre_tokenizer)
    alike = {rule for rule in set(SPLIT_RULES.values()) if words(rule.spec()) == expected}
    if not (names := [name for name, rule in SPLIT_RULES.items() if rule in alike]):
        raise UnsupportedError(f"{vocabulary.name}: GGUF has no name for this tokenizer's way of splitting text")
    return min(names, key=lambda name: SPLIT_RULES[name].whole_words != vocabulary.whole_words)
