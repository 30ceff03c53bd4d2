"""llama2.c's tokenizer.bin, in its three generations."""

import struct

from pronk.errors import ModelFileError
from pronk.text.vocabulary import BYTE, CONTROL, NORMAL, SPACE, UNKNOWN, Prefix, Vocabulary

_FIRST_PIECE = b"\5\0\0\0<unk>"
_FIRST_NORMAL = 3 + 256


def is_tokenizer_bin(data: bytes) -> bool:
    return data.startswith(_FIRST_PIECE) or data.startswith(_FIRST_PIECE, 8)


def read_tokenizer_bin(data: bytes, name: str) -> Vocabulary:
    scored = not data.startswith(_FIRST_PIECE)  # the first generation has no header and no scores
    head = struct.Struct("<fI" if scored else "<I")
    offset = 4 if scored else 0
    pieces, scores = [], []
    while offset + head.size <= len(data):
        fields = head.unpack_from(data, offset)
        start = offset + head.size
        offset = start + fields[-1]
        pieces.append(data[start:offset].decode(errors="replace").replace(" ", SPACE))
        scores.append(fields[0])
    if offset != len(data) or len(pieces) < _FIRST_NORMAL:
        raise ModelFileError(f"{name}: the tokenizer is cut short or damaged at token {len(pieces):,}")
    if not scored:  # Llama's scores fall with the id, except that spaces merge last
        scores = [_FIRST_NORMAL - token if piece.strip(SPACE) else -1e9 for token, piece in enumerate(pieces)]
    # The generations spell these differently, but they mean the same.
    pieces[:_FIRST_NORMAL] = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * (len(pieces) - _FIRST_NORMAL)
    roles = {"unk": 0, "bos": 1, "eos": 2}
    return Vocabulary(name, pieces, kinds, scores=scores, prefix=Prefix.ALWAYS, roles=roles, adds_bos=True)
