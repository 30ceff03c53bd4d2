import struct

import gguf
import numpy as np
import pytest

from pronk.errors import ModelFileError
from pronk.formats.imatrix import read_imatrix

ENTRIES = {"blk.0.attn_q.weight": [1.0, 2.0, 3.0, 4.0], "blk.0.ffn_up_exps.weight": [5.0, 6.0, 0.0, 0.0]}


def legacy():
    entries = (struct.pack(f"<i{len(k)}sii4f", len(k), k.encode(), 7, 4, *v) for k, v in ENTRIES.items())
    return struct.pack("<i", 2) + b"".join(entries)


def cimatrix():
    entries = (struct.pack(f"<Q{len(k)}sQ4f", len(k), k.encode(), 4, *v) for k, v in ENTRIES.items())
    return struct.pack("<Q", 2) + b"".join(entries)


def read(path):
    return {name: values.tolist() for name, values in read_imatrix(path).items()}


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "imatrix")
    for name, values in tensors.items():
        writer.add_tensor(name, np.array(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    "stored", [legacy(), legacy() + struct.pack("<ii5s", 7, 5, b"a.txt"), cimatrix()], ids=["bare", "trailer", "c"]
)
def test_flat_forms_are_told_apart_by_content(tmp_path, stored):
    (tmp_path / "m.dat").write_bytes(stored)
    assert read(tmp_path / "m.dat") == ENTRIES


def test_gguf_form(tmp_path):
    sums = {f"{name}.in_sum2": np.reshape(values, (-1, 2 if "exps" in name else 4)) for name, values in ENTRIES.items()}
    write_gguf(tmp_path / "m.gguf", sums | {f"{name}.counts": [[9]] for name in ENTRIES})
    assert read(tmp_path / "m.gguf") == ENTRIES


def test_other_files_are_refused(tmp_path):
    write_gguf(tmp_path / "model.gguf", ENTRIES)
    (tmp_path / "text").write_text("The calibration text, given by mistake.")
    for name in ("model.gguf", "text"):
        with pytest.raises(ModelFileError, match="not an importance matrix"):
            read(tmp_path / name)


@pytest.mark.parametrize("whole", [legacy(), cimatrix()], ids=["imatrix", "cimatrix"])
def test_every_truncation_is_refused(tmp_path, whole):
    for length in range(len(whole)):
        (tmp_path / str(length)).write_bytes(whole[:length])
        with pytest.raises(ModelFileError):
            read(tmp_path / str(length))
