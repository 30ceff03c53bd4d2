"""Find the files of an adapter, an X-LoRA or a set of gates: on this machine, or on the hub."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath

from pronk.errors import ModelFileError, UnsupportedError
from pronk.formats import hub
from pronk.formats.paths import existing_path
from pronk.formats.sources import parse_hub_id

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def locate_adapter(source: str | Path) -> Path:
    """A PEFT folder or a GGUF file. A hub id may end in ":subfolder" or ":file.gguf"."""
    if hub_id := parse_hub_id(source):
        repo, selector = hub_id
        folder, chosen = hub.fetch(repo, lambda files: _choose(str(source), files, selector or ""))
    else:
        folder = existing_path(source)
        if not folder.is_dir():
            return folder.parent if folder.name in (PEFT_CONFIG, PEFT_WEIGHTS) else _unless_pickled(folder)
        chosen = _choose(str(folder), sorted(path.name for path in folder.glob("*")), "")
    path = folder / chosen[0]
    return path.parent if path.name == PEFT_CONFIG else path


def locate_folder(source: str | Path, wanted: Callable[[str], object]) -> Path:
    """A local folder, or that of a hub repository once its `wanted` files are downloaded."""
    if not (hub_id := parse_hub_id(source)):
        path = existing_path(source)
        return path if path.is_dir() else path.parent
    folder, _ = hub.fetch(hub_id[0], lambda files: [name for name in files if wanted(name)])
    return folder / (hub_id[1] or "")


def _choose(where: str, files: list[str], selector: str) -> list[str]:
    if selector in files:
        return [selector]
    beside = [name for name in files if PurePosixPath(name).parent == PurePosixPath(selector)]
    peft = [str(PurePosixPath(selector, name)) for name in (PEFT_CONFIG, PEFT_WEIGHTS)]
    if set(peft) <= set(beside):
        return peft
    if len(ggufs := [name for name in beside if name.endswith(".gguf")]) == 1:
        return ggufs
    for name in beside:
        _unless_pickled(Path(where, name))
    raise ModelFileError(f"{where}: holds neither {PEFT_CONFIG} with {PEFT_WEIGHTS}, nor exactly one GGUF file")


def _unless_pickled(path: Path) -> Path:
    if path.name == "adapter_model.bin":
        raise UnsupportedError(f"{path}: pickled weights can run code, so they are never loaded; use safetensors")
    return path
