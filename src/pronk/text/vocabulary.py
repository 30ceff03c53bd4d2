"""What every tokenizer file is read into."""

import codecs
import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

SPACE = "▁"  # how SentencePiece writes a space
BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")

# The kinds of token, numbered as in SentencePiece and GGUF. User-defined tokens are matched whole, and shown.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

Spec = dict[str, Any]  # a component in the notation of tokenizer.json


class Prefix(Enum):
    """Where SentencePiece's dummy space goes."""

    NEVER = auto()
    FIRST = auto()  # at the start of the text
    ALWAYS = auto()  # and after every added token


@dataclass
class Vocabulary:
    """A BPE vocabulary. Merges are ranked by the list `merges` ("left right") or else by the `scores` of results."""

    name: str  # the file, for messages
    pieces: list[str]
    kinds: list[int]
    byte_level: bool = False  # GPT-2's alphabet of bytes, rather than SentencePiece's characters
    merges: list[str] | None = None
    scores: list[float] = field(default_factory=list)
    whole_words: bool = False  # a word that is a token needs no merging
    normalizer: Spec | None = None
    pre_tokenizer: Spec | None = None
    split_rule: str | None = None  # GGUF's name for the pre-tokenizer, if the file gave one
    prefix: Prefix = Prefix.NEVER
    doubles_space: bool = True  # whether text that starts with a space gets the dummy one too
    strips_left: set[int] = field(default_factory=set)  # added tokens that swallow the white space beside them
    strips_right: set[int] = field(default_factory=set)
    roles: dict[str, int] = field(default_factory=dict)  # "bos", "eos", "eot", "pad"... to id
    adds_bos: bool = False
    chat_templates: dict[str, str] = field(default_factory=dict)


def _byte_alphabet() -> str:
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return "".join(chr(byte if byte in visible else next(stand_ins)) for byte in range(256))


_BYTE_OF = codecs.charmap_build(_byte_alphabet())


def piece_bytes(vocabulary: Vocabulary, token: int) -> bytes:
    """The bytes that a token stands for."""
    piece, kind = vocabulary.pieces[token], vocabulary.kinds[token]
    if kind == UNUSED:
        return b""
    if kind == BYTE and BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    if not vocabulary.byte_level:
        return (piece if kind == CONTROL else piece.replace(SPACE, " ")).encode()
    if kind == NORMAL:
        try:
            return codecs.charmap_encode(piece, "strict", _BYTE_OF)[0]
        except UnicodeEncodeError:  # an added token that its file calls normal
            pass
    return piece.encode()
