"""From what a user names (a file, a folder or a hub id) to a local path, and what kind of model it holds."""

import re
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Literal

from pronk.errors import ModelFileError, OptionError, UnsupportedError
from pronk.formats import gguf, hub
from pronk.formats.llama2c import is_llama2c
from pronk.formats.paths import existing_path, local_path

Kind = Literal["llama2c", "gguf", "safetensors"]

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?<!\.gguf)(?<!\.bin)(?<!\.safetensors)(?::(.+))?", re.ASCII)
_WEIGHTS = re.compile(r"model[^/]*\.safetensors(\.index\.json)?")
_COMPANION = re.compile(r"mmproj|imatrix\.gguf")  # GGUF files that are not models
_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", "pytorch_model.bin", "pytorch_model.bin.index.json")
_PICKLED = "pickled weights can run code, so they are never loaded; use safetensors or GGUF"
_SETTINGS = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "chat_template.json"),
)


def parse_hub_id(source: str | Path) -> tuple[str, str | None] | None:
    """The repository and whatever follows its colon; None if `source` is a local path, which always wins."""
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    return (match[1], match[2]) if match and not local_path(source).exists() else None


def locate(source: str | Path, *, revision: str | None = None, weights: bool = True) -> Path:
    """A single file, or a Hugging Face folder. Without `weights`, no safetensors are downloaded."""
    if hub_id := parse_hub_id(source):
        repo, selector = hub_id
        folder, chosen = hub.fetch(repo, lambda files: _choose(repo, files, selector, weights), revision=revision)
        return folder if chosen[0] in _SETTINGS else folder / chosen[0]
    if revision is not None:
        raise OptionError(f"a revision applies only to a hub id, which {source} is not", "revision")
    if not source or not isinstance(source, str | PathLike):
        raise OptionError(f"a model is a file, a folder or a hub id, not {source!r}")
    path = existing_path(source)
    if path.name in ("config.json", "model.safetensors.index.json"):
        return path.parent
    if not path.is_dir():
        return path
    first = _choose(str(path), sorted(each.name for each in path.glob("*")), None, weights)[0]
    return path / first if first.endswith(".gguf") else path


def identify(path: Path) -> Kind | None:
    """By content, whatever the name. None if it is no kind of model."""
    if path.is_dir():
        return "safetensors"
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from None
    if start.startswith(gguf.MAGIC):
        return "gguf"
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if is_llama2c(start):
        return "llama2c"
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")):  # what torch.save writes now, and wrote once
        raise UnsupportedError(f"{path}: {_PICKLED}")
    if start.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"{path}: only a Git LFS pointer; run `git lfs pull` to get the file")
    return None


def weights_file(path: Path) -> Path:
    """What to give `read_safetensors`, for a folder or any of its safetensors files."""
    if path.is_file() and not re.search(r"-\d+-of-\d+", path.name):
        return path
    whole = (path if path.is_dir() else path.parent) / "model.safetensors"
    return whole if whole.exists() else whole.with_name("model.safetensors.index.json")


def _choose(where: str, files: list[str], selector: str | None, weights: bool) -> list[str]:
    """The files that make up one model, the main one first."""
    if selector in files and not selector.endswith(".gguf"):  # a llama2.c checkpoint, with any tokenizer beside it
        beside = [name for name in files if PurePosixPath(name).parent == PurePosixPath(selector).parent]
        return [selector, *(name for name in beside if re.fullmatch(r"tok\w+\.bin", PurePosixPath(name).name))]
    ggufs = [name for name in files if name.endswith(".gguf") and (name == selector or not _COMPANION.search(name))]
    tensors = [name for name in files if _WEIGHTS.fullmatch(name)]
    if selector or (ggufs and not tensors):
        return _choose_gguf(where, ggufs, selector)
    vocabulary = "tokenizer.json" if "tokenizer.json" in files else "tokenizer.model"
    small = [name for name in (*_SETTINGS, vocabulary) if name in files]
    small += [name for name in files if name.startswith("additional_chat_templates/")]
    if not weights and small:
        return small
    if tensors and "config.json" in files:
        return small + (["model.safetensors"] if "model.safetensors" in tensors else tensors)
    if any(name.endswith(".onnx") for name in files):
        raise UnsupportedError(f"{where}: holds only ONNX graphs, but this needs the weights, as GGUF or safetensors")
    if any(name.endswith(_PICKLE_SUFFIXES) for name in files):
        raise UnsupportedError(f"{where}: {_PICKLED}")
    raise ModelFileError(f"{where}: holds neither a GGUF file nor config.json with model.safetensors")


def _choose_gguf(where: str, files: list[str], selector: str | None) -> list[str]:
    models: dict[str, list[str]] = {}
    for name in files:
        split = gguf.SPLIT_NAME.fullmatch(name)
        whole = f"{split[1]}.gguf" if split else name
        if not split or whole not in files:  # some repositories hold both forms
            models.setdefault(whole, []).append(name)
    if selector in files:
        split = gguf.SPLIT_NAME.fullmatch(selector)
        return [n for n in files if (m := gguf.SPLIT_NAME.fullmatch(n)) and m[1] == split[1]] if split else [selector]
    tag = re.compile(rf"(^|[-._/]){re.escape(selector)}\.gguf$" if selector else "", re.IGNORECASE)
    matches = [parts for whole, parts in models.items() if tag.search(whole)]
    if len(matches) == 1:
        return matches[0]
    choices = ", ".join(parts[0] for parts in matches or models.values()) or "none"
    cause = "holds several GGUF files, so name one" if matches else f"no GGUF file matches {selector!r}; it has"
    raise ModelFileError(f"{where}: {cause}: {choices}")


def folder_name(folder: Path) -> str:
    """In the hub's cache a model's folder is named after its commit, so give its repository instead."""
    folder = folder.resolve()
    repository = folder.parent.parent.name
    is_cached = folder.parent.name == "snapshots" and repository.startswith("models--")
    return repository.removeprefix("models--").replace("--", "/") if is_cached else folder.name
