"""A tokenizer from each kind of source."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pronk.errors import ModelFileError
from pronk.text.gguf import read_gguf_vocabulary
from pronk.text.huggingface import apply_config, read_tokenizer_json
from pronk.text.llama2c import is_tokenizer_bin, read_tokenizer_bin
from pronk.text.sentencepiece import is_sentencepiece, read_sentencepiece
from pronk.text.tokenizer import Tokenizer
from pronk.text.vocabulary import Vocabulary

MAX_FILE_BYTES = 256 << 20


def from_gguf(metadata: Mapping[str, Any], name: str) -> Tokenizer:
    """The tokenizer in a GGUF file's metadata. `name` stands for the file in errors."""
    return Tokenizer(read_gguf_vocabulary(metadata, name))


def from_file(path: str | Path) -> Tokenizer:
    """A tokenizer.bin, tokenizer.model or tokenizer.json, recognised by its content."""
    return Tokenizer(_read(Path(path)))


def from_folder(path: str | Path) -> Tokenizer:
    """The tokenizer of a Hugging Face folder, with its special tokens and chat templates."""
    folder = Path(path)
    for file in (folder / "tokenizer.json", folder / "tokenizer.model"):
        if file.exists():
            vocabulary = _read(file)
            apply_config(vocabulary, folder)
            return Tokenizer(vocabulary)
    raise ModelFileError(f"{folder} has no tokenizer.json or tokenizer.model: give a tokenizer separately")


def _read(path: Path) -> Vocabulary:
    try:
        data = path.read_bytes() if path.stat().st_size <= MAX_FILE_BYTES else b""
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from None
    if is_tokenizer_bin(data):
        return read_tokenizer_bin(data, str(path))
    if data[:64].decode(json.detect_encoding(data), "ignore").lstrip().startswith("{"):
        return read_tokenizer_json(data, str(path))
    if is_sentencepiece(data):
        return read_sentencepiece(data, str(path))
    raise ModelFileError(f"{path} is not a tokenizer.bin, tokenizer.model or tokenizer.json")
