"""Write a few small float32 tensors as safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pronk.formats.output import whole_or_nothing


def write_safetensors(path: Path, tensors: Mapping[str, NDArray[np.float32]]) -> None:
    """An earlier file stays whole until the new one is."""
    header, end = {}, 0
    for name, values in tensors.items():
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [end, end := end + 4 * values.size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with whole_or_nothing(path) as partial, partial.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *(v.astype("<f4").tobytes() for v in tensors.values())])
