import pickle

import gguf
import numpy as np
import pytest

from pronk.quant.decode import decode
from pronk.quant.formats import FORMATS


@pytest.mark.parametrize("form", FORMATS.values(), ids=str)
def test_every_description_decodes_as_the_gguf_package_does(form):
    kind = gguf.GGMLQuantizationType[form.name]
    assert (form.gguf_id, form.block, form.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    rows = np.random.default_rng(0).integers(0, 256, (40, form.row_bytes(512)), np.uint8)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(decode(rows, form), gguf.dequantize(rows, kind))
    assert pickle.loads(pickle.dumps(form)) is form
