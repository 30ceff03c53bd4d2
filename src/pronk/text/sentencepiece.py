"""SentencePiece's tokenizer.model: the few fields of its protocol buffer that encoding needs."""

import struct
from collections.abc import Iterator
from typing import Any

from pronk.errors import ModelFileError, UnsupportedError
from pronk.text.vocabulary import BYTE, NORMAL, Prefix, Vocabulary

# Field numbers in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX = 3, 24
_CHARACTER_MAP, _DUMMY_PREFIX, _SQUEEZE_SPACES = 2, 3, 4
_ROLES = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2), "pad": (43, -1)}  # with their defaults
_MODEL_TYPES = {1: "unigram", 2: "BPE", 3: "word", 4: "character"}
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def is_sentencepiece(data: bytes) -> bool:
    return data[:1] == data[2:3] == b"\n"  # a list of pieces, and the text of the first


def read_sentencepiece(data: bytes, name: str) -> Vocabulary:
    pieces, scores, kinds = [], [], []
    specs: dict[int, dict[int, Any]] = {}
    try:
        for number, value in _fields(data):
            if number == _PIECES:
                piece = dict(_fields(value))
                pieces.append(piece[_TEXT].decode())
                scores.append(struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0])
                kinds.append(piece.get(_KIND, NORMAL))
            elif number in (_TRAINER, _NORMALIZER):
                specs[number] = dict(_fields(value))
        trainer, normalizer = specs[_TRAINER], specs[_NORMALIZER]
        roles = {role: trainer.get(*field) for role, field in _ROLES.items()}
        roles = {role: token for role, token in roles.items() if 0 <= token < len(pieces)}
        if not all(NORMAL <= kind <= BYTE for kind in kinds):
            raise ValueError
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise ModelFileError(f"{name}: the SentencePiece model is cut short or damaged") from None

    model_type = _MODEL_TYPES.get(trainer.get(_MODEL_TYPE, 1), "unknown")
    for used, feature in (
        (model_type != "BPE", f"the {model_type} model type"),
        (trainer.get(_SPACE_AS_SUFFIX), "treat_whitespace_as_suffix"),
        (normalizer.get(_CHARACTER_MAP), "a normalization rule"),
        (normalizer.get(_SQUEEZE_SPACES, True), "remove_extra_whitespaces"),
    ):
        if used:
            raise UnsupportedError(f"{name}: SentencePiece with {feature} is not supported")
    prefix = Prefix.ALWAYS if normalizer.get(_DUMMY_PREFIX, True) else Prefix.NEVER
    return Vocabulary(name, pieces, kinds, scores=scores, prefix=prefix, roles=roles, adds_bos=True)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its value as an int or as bytes."""
    offset = 0
    while offset < len(message):
        key, offset = _varint(message, offset)
        wire_type = key & 7
        if wire_type == 0:
            value, offset = _varint(message, offset)
            yield key >> 3, value
            continue
        size, offset = _varint(message, offset) if wire_type == 2 else (_FIXED_SIZES[wire_type], offset)
        if offset + size > len(message):
            raise ValueError
        yield key >> 3, message[offset : offset + size]
        offset += size


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    if (byte := data[offset]) < 0x80:
        return byte, offset + 1
    value = 0
    for place in range(10):
        byte = data[offset + place]
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, offset + place + 1
    raise ValueError
