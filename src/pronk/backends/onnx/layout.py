"""Which files make up an ONNX model, on disk or on the hub. This imports no ONNX library."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pronk.errors import ModelFileError
from pronk.formats import hub
from pronk.formats.json_file import read_object
from pronk.formats.paths import local_path
from pronk.formats.sources import identify, locate, parse_hub_id
from pronk.model.config import MAX_LAYERS
from pronk.model.settings import Settings

GENAI_CONFIG = "genai_config.json"
WHOLE, EMBED, LAYER, NORM, HEAD = "model.onnx", "embed.onnx", "decoder-merge-{}.onnx", "norm.onnx", "head.onnx"
LAYER_INPUTS = ["hidden_in", "attn_mask", "position_ids", "past_key_in", "past_value_in"]
LAYER_OUTPUTS = ["hidden_out", "past_key", "past_value"]
PAST, PRESENT = "past_key_values.%d.{}", "present.%d.{}"
_MERGED, _PAIR = "decoder_model_merged.onnx", ["decoder_model.onnx", "decoder_with_past_model.onnx"]
_LAYER_NAME = re.compile(r"decoder-merge-(\d+)\.onnx")
_PROTOBUF_START = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")  # the IR version, then a later field
_SMALL_SUFFIXES = (".json", ".jinja", "tokenizer.model")


@dataclass(frozen=True)
class Layout:
    graphs: list[Path]  # in running order; or one whole model; or a whole model and its twin that takes a past
    home: Path  # the folder with the tokenizer and configs

    @property
    def is_split(self) -> bool:
        return self.graphs[0].name == EMBED


def holds_onnx(source: str | Path, revision: str | None) -> bool:
    """A folder or repository that also has GGUF or safetensors weights counts as those, unless a graph is named."""
    if hub_id := parse_hub_id(source):
        repo, selector = hub_id
        files: list[str] = []

        def note(listing: list[str]) -> list[str]:
            files[:] = listing
            return [name for name in listing if name == "config.json"]

        hub.fetch(repo, note, revision=revision)
        return bool(_graphs_under(files, selector)) if selector else _only_onnx(files)
    with suppress(OSError, TypeError, ValueError):  # opening it as another kind of model says what is wrong
        path = local_path(source)
        if path.is_dir():
            return _only_onnx(_list(path))
        with path.open("rb") as file:
            return bool(_PROTOBUF_START.match(file.read(3))) and identify(path) is None
    return False


def find_layout(source: str | Path, revision: str | None = None) -> Layout:
    if hub_id := parse_hub_id(source):
        repo, selector = hub_id
        root, chosen = hub.fetch(repo, lambda files: _choose_downloads(repo, files, selector), revision=revision)
        path = root / chosen[0] if selector == chosen[0] else (root / chosen[0]).parent
    elif (path := locate(source, revision=revision) if revision else local_path(source)).is_dir():
        path /= _graph_folder(str(path), _list(path))
    folder = path if path.is_dir() else path.parent
    if not path.is_dir() and not _is_split([path.name]) and path.name not in _PAIR:
        names = [path.name]
    elif (folder / GENAI_CONFIG).exists():
        names = [genai_decoder(folder).positive("filename", str, WHOLE)]
    else:
        names = _graph_names(str(folder), [each.name for each in folder.glob("*.onnx")])
    for name in names:
        if not local_path(folder / name).is_file():
            expected = f"{EMBED}, {LAYER.format('N')} for every layer from 0, {NORM} and {HEAD}"
            raise ModelFileError(f"{folder / name}: missing; expected {expected if _is_split(names) else 'a graph'}")
    settled = any((folder / name).exists() for name in (GENAI_CONFIG, "config.json"))
    return Layout([folder / name for name in names], folder.parent if folder.name == "onnx" and not settled else folder)


def genai_decoder(folder: Path) -> Settings:
    """`model.decoder` of onnxruntime-genai's config."""
    return section(folder / GENAI_CONFIG, "model", "decoder")


def section(path: Path, *keys: str) -> Settings:
    """An object inside a JSON file; empty if either is absent."""
    settings = Settings(read_object(path) if path.exists() else {}, str(path))
    for key in keys:
        settings = Settings(settings.table(key), str(path))
    return settings


def _list(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for pattern in ("*", "onnx/*.onnx") for path in folder.glob(pattern)]


def _only_onnx(files: list[str]) -> bool:
    native = any(name.endswith(".gguf") or re.fullmatch(r"model[^/]*\.safetensors", name) for name in files)
    return not native and any(name.endswith((".onnx", GENAI_CONFIG)) for name in files)


def _is_split(names: list[str]) -> bool:
    return any(name == EMBED or _LAYER_NAME.fullmatch(name) for name in names)


def _graphs_under(files: list[str], selector: str) -> list[str]:
    wanted = PurePosixPath(selector)
    return [name for name in files if name.endswith(".onnx") and (name == selector or wanted in _parents(name))]


def _parents(name: str) -> list[PurePosixPath]:
    return list(PurePosixPath(name).parents)


def _graph_folder(where: str, files: list[str]) -> str:
    folders = sorted({str(_parents(name)[0]) for name in files if name.endswith((".onnx", GENAI_CONFIG))})
    if "." not in folders and len(folders) != 1:
        raise ModelFileError(f"{where}: name one of its ONNX folders: {', '.join(folders) or 'it has none'}")
    return "." if "." in folders else folders[0]


def _graph_names(where: str, names: list[str]) -> list[str]:
    if _is_split(names):
        last = max((int(match[1]) for match in map(_LAYER_NAME.fullmatch, names) if match), default=0)
        return [EMBED, *map(LAYER.format, range(min(last, MAX_LAYERS) + 1)), NORM, HEAD]
    for name in (WHOLE, _MERGED):
        if name in names:
            return [name]
    if set(_PAIR) & set(names):
        return _PAIR
    if len(names) != 1:
        raise ModelFileError(f"{where}: name one of its graphs: {', '.join(sorted(names)) or 'it has none'}")
    return names


def _choose_downloads(repo: str, files: list[str], selector: str | None) -> list[str]:
    """The graphs first, then their external data and the small files."""
    if not (graphs := _graphs_under(files, selector or ".")):
        raise ModelFileError(f"{repo}: has no ONNX graph" + (f" at {selector}" if selector else ""))
    folder = PurePosixPath(_graph_folder(repo, graphs))
    names = _graph_names(repo, [PurePosixPath(name).name for name in graphs if _parents(name)[0] == folder])
    stems = tuple(str(folder / name) for name in names)
    homes = {folder, folder.parent} if folder.name == "onnx" else {folder}
    small = [name for name in files if name.endswith(_SMALL_SUFFIXES) and _parents(name)[0] in homes]
    return [name for name in files if name.startswith(stems)] + small
