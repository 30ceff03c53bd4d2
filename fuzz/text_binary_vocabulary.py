"""llama2.c's tokenizer.bin and SentencePiece's tokenizer.model."""

import struct

from fuzz.common.text import use_tokenizer
from pronk.text.load import from_file

_WORDS = [" ", "a", "b", "ab", " a", " ab"]


def _field(number, value):
    if isinstance(value, int):
        return bytes([number << 3, value])
    return bytes([number << 3 | 2, len(value)]) + value


def seeds():
    pieces = [b"<unk>", *[b""] * 258, *(word.encode() for word in _WORDS)]
    yield b"".join(struct.pack("<I", len(piece)) + piece for piece in pieces)
    yield bytes(4) + b"".join(struct.pack("<fI", -token, len(piece)) + piece for token, piece in enumerate(pieces))
    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3, "<x>": 4, "<0x0A>": 6} | {word.replace(" ", "▁"): 1 for word in _WORDS}
    listed = [_field(1, piece.encode()) + b"\x15\0\0\x80\xbf" + _field(3, kind) for piece, kind in kinds.items()]
    yield b"".join(_field(1, piece) for piece in listed) + _field(2, _field(3, 2)) + _field(3, _field(4, 0))


def run(data, folder):
    (folder / "tokenizer").write_bytes(data)
    use_tokenizer(from_file(folder / "tokenizer"))
