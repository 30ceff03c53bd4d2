"""Open a model from any source. This reads headers only; weights stay in their files until a back end wants them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pronk.errors import ModelFileError
from pronk.formats.gguf import read_gguf
from pronk.formats.json_file import read_object
from pronk.formats.llama2c import read_llama2c
from pronk.formats.safetensors import read_safetensors
from pronk.formats.sources import Kind, folder_name, identify, locate, parse_hub_id, weights_file
from pronk.model import config as configs
from pronk.model.architectures import Architecture
from pronk.model.config import Config
from pronk.model.generation import read_end_ids, read_sampling
from pronk.model.parts import Decoder
from pronk.model.quirks import text_weights
from pronk.model.settings import Settings
from pronk.model.weights import assemble

if TYPE_CHECKING:
    from pronk.text.tokenizer import Tokenizer

_SPARE_TOKENS = 8  # added tokens with no row, such as small Gemma 3's for images and Code Llama 34B's for infilling


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    path: Path  # a file, or a Hugging Face folder
    kind: Kind
    architecture: Architecture
    config: Config
    metadata: Mapping[str, Any] = field(repr=False)  # config.json or GGUF's metadata, as found
    decoder: Decoder = field(repr=False)
    sampling: dict[str, Any]  # whichever of temperature, top_k, top_p, min_p and repetition_penalty the files give
    end_ids: frozenset[int]
    tokenizer_source: str | Path | None = None  # in place of the model's own

    def load_tokenizer(self) -> Tokenizer:
        """Apart from opening, so that it can run in a thread while the weights load."""
        vocab_size, source = self.decoder.vocab_size, self.tokenizer_source
        if source is None and self.kind == "llama2c":
            source = _find_tokenizer_bin(self.path, vocab_size)
        tokenizer = _own_tokenizer(self.path, self.kind, self.metadata) if source is None else open_tokenizer(source)
        check_tokenizer(tokenizer, vocab_size, source or self.path, own=source is None, exact=self.kind == "llama2c")
        return tokenizer


def check_tokenizer(
    tokenizer: Tokenizer, vocab_size: int, where: str | Path, *, own: bool, exact: bool = False
) -> None:
    """Embeddings are often padded, but a stranger's tokenizer of half the size is a mistake."""
    size = tokenizer.vocab_size
    if not (size == vocab_size if exact else (0 if own else vocab_size // 2) < size <= vocab_size + _SPARE_TOKENS):
        raise ModelFileError(f"{where}: the tokenizer has {size} tokens, but the model has {vocab_size}")


def open_checkpoint(
    source: str | Path, *, revision: str | None = None, tokenizer: str | Path | None = None
) -> Checkpoint:
    """`source` is a file, a folder, or a hub id with an optional ":file.gguf" or ":Q4_K_M"."""
    hub_id = parse_hub_id(source)
    if hub_id and (config_path := locate(source, revision=revision, weights=False) / "config.json").is_file():
        configs.from_hugging_face(read_object(config_path), str(source))  # refuse before gigabytes are downloaded
    path = locate(source, revision=revision)
    kind = identify(path)
    if kind is None:
        cause = "not a GGUF, safetensors or llama2.c model" if path.stat().st_size else "the file is empty"
        raise ModelFileError(f"{path}: {cause}")
    if kind == "safetensors":
        folder = path if path.is_dir() else path.parent
        metadata = read_object(config_path := folder / "config.json")
        architecture, config = configs.from_hugging_face(metadata, str(config_path))
        tensors = read_safetensors(weights_file(path))
        whole = Settings(metadata, str(config_path))
        sources = [whole, replace(whole, values=whole.table("text_config"))]
        generation_path = folder / "generation_config.json"
        generation = Settings(read_object(generation_path) if generation_path.exists() else {}, str(generation_path))
        path, name = folder, folder_name(folder)
    else:
        file = read_gguf(path) if kind == "gguf" else read_llama2c(path)
        if not file.tensors:
            raise ModelFileError(f"{path}: holds no weights; it may be only a vocabulary")
        metadata, tensors, name = file.metadata, file.tensors, path.stem
        architecture, config = configs.from_gguf(metadata, tensors, str(path))
        sources, generation = [], Settings(metadata, str(path), gguf_prefix="")
    decoder = assemble(architecture, config, text_weights(tensors), str(path), gguf=kind != "safetensors")
    return Checkpoint(
        name=str(source) if hub_id else name,
        path=path,
        kind=kind,
        architecture=architecture,
        config=replace(config, tied=decoder.head.weight is decoder.embedding.weight),
        metadata=metadata,
        decoder=decoder,
        sampling=read_sampling(generation),
        end_ids=read_end_ids([*sources, generation], decoder.vocab_size),
        tokenizer_source=tokenizer,
    )


def open_tokenizer(source: str | Path, *, revision: str | None = None) -> Tokenizer:
    """From any model source, a vocabulary-only GGUF, or a tokenizer.bin, tokenizer.model or tokenizer.json."""
    from pronk.text import load

    path = locate(source, revision=revision, weights=False)
    kind = identify(path)
    if kind is None:
        return load.from_file(path)
    if kind == "llama2c":
        return open_checkpoint(path).load_tokenizer()
    return _own_tokenizer(path, kind, read_gguf(path).metadata if kind == "gguf" else {})


def _own_tokenizer(path: Path, kind: Kind, metadata: Mapping[str, Any]) -> Tokenizer:
    from pronk.text import load

    if kind == "gguf":
        return load.from_gguf(metadata, str(path))
    return load.from_folder(path if path.is_dir() else path.parent)


def _find_tokenizer_bin(checkpoint: Path, vocab_size: int) -> Path:
    # llama2.c names a vocabulary trained for one model after its size.
    for path in (
        checkpoint.with_name(f"tok{vocab_size}.bin"),
        checkpoint.with_name("tokenizer.bin"),
        Path("tokenizer.bin"),
    ):
        if path.is_file():
            return path
    raise ModelFileError(f"{checkpoint}: no tokenizer.bin beside it or in the working directory; name one with -z")
