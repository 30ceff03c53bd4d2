import pytest

from pronk.formats.gguf import read_gguf
from pronk.text.load import from_file, from_folder, from_gguf
from tests.shared import data, smollm2


@pytest.fixture(scope="session")
def llama():
    return from_file(data("llama2c-tokenizer/tokenizer.model"))


@pytest.fixture(scope="session")
def smol():
    return from_folder(smollm2())


@pytest.fixture(scope="session")
def starcoder():
    return from_gguf(read_gguf(data("ggml-vocab/ggml-vocab-starcoder.gguf")).metadata, "starcoder")


@pytest.fixture(scope="session")
def smol_oracle():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smollm2())
