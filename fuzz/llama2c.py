"""The header of a llama2.c checkpoint, in a file of the size that it describes."""

import re
import struct

import numpy as np

from fuzz.common.models import NOISE
from fuzz.common.mutate import mutate_header
from pronk.backends.reference.forward import forward
from pronk.errors import ModelFileError
from pronk.model.checkpoint import open_checkpoint

_SIZES = (32, 64, 2, 4, 2, 16, 8)


def mutate(data, random):
    return mutate_header(data, random, len(data))


def seeds():
    yield struct.pack("<7i", *_SIZES)
    yield from (struct.pack("<4s8i?i", b"24ka", version, *_SIZES, False, 32) for version in (1, 2))


def run(data, folder):
    path = folder / "model.bin"
    path.write_bytes(data.ljust(256, b"\0"))
    try:
        checkpoint = open_checkpoint(path)
    except ModelFileError as error:
        if not (size := re.search(r"describes ([\d,]+) bytes", str(error))):
            raise
        path.write_bytes((data.ljust(256, b"\0") + 4 * NOISE)[: int(size[1].replace(",", ""))])
        checkpoint = open_checkpoint(path)
    with np.errstate(all="ignore"):
        forward(checkpoint.decoder, [0, 0])
