"""mistral.rs's TOML description of an AnyMoE."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pronk.errors import ModelFileError
from pronk.formats.paths import local_path
from pronk.formats.sources import parse_hub_id
from pronk.model.settings import Settings

_KEYS = {
    "anymoe": {"dataset_json", "dataset_csv", "prefix", "mlp", "model_ids", "layers", "config"},
    "config": {
        "hidden_size",
        "lr",
        "epochs",
        "batch_size",
        "expert_type",
        "gate_model_id",
        "training",
        "loss_csv_path",
    },
    "lora_adapter": {"rank", "alpha", "target_modules"},
}


@dataclass(frozen=True)
class AnyMoeConfig:
    path: Path
    base: str | Path | None
    experts: tuple[str | Path, ...]  # numbered from 1, since the base is expert 0
    lora: Mapping[str, Any] | None  # keys that replace those of each adapter's config; None if experts are whole models
    lora_targets: tuple[str, ...]  # empty for all
    layers: tuple[int, ...]  # empty for all
    prefix: str
    mlp: str
    width: int | None
    gates: str | Path  # a folder or a hub id
    dataset: Path | None
    learning_rate: float
    epochs: int
    batch_size: int
    loss_csv: Path | None

    def invalid(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.path}: {cause}")


def read_config(source: str | Path) -> AnyMoeConfig:
    path = local_path(source)
    try:
        whole = Settings(tomllib.loads(path.read_text(encoding="utf-8-sig")), str(path))
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path}: invalid TOML: {error}") from None
    mixture = _table(whole, "anymoe")
    config, model = _table(mixture, "config"), Settings(whole.table("model"), whole.where)
    if not (experts := mixture.items("model_ids", str)):
        raise whole.invalid("[anymoe] needs model_ids, a list of experts")

    kind = config.raw("expert_type")
    lora = Settings({}, whole.where) if kind == "lora_adapter" else None
    if isinstance(kind, dict) and kind.keys() == {"lora_adapter"}:
        lora = _table(Settings(kind, whole.where), "lora_adapter")
    elif not lora and kind != "fine_tuned":
        raise whole.invalid('[anymoe.config] needs expert_type, "fine_tuned" or "lora_adapter"')
    stated = {"r": lora.get("rank", int), "lora_alpha": lora.get("alpha", float)} if lora else {}

    base = model.get("model_id", str) or model.get("quantized_model_id", str)
    base_source = _source(path, base) if base else None
    if base_source and (file_name := model.get("quantized_filename", str)):
        base_source = base_source / file_name if isinstance(base_source, Path) else f"{base_source}:{file_name}"
    dataset = mixture.get("dataset_json", str) or mixture.get("dataset_csv", str)
    gates, loss_csv = config.get("gate_model_id", str) or ".", config.get("loss_csv_path", str)
    return AnyMoeConfig(
        path=path,
        base=base_source,
        experts=tuple(_source(path, expert) for expert in experts),
        lora={key: value for key, value in stated.items() if value is not None} if lora else None,
        lora_targets=lora.items("target_modules", str) if lora else (),
        layers=mixture.items("layers", int),
        prefix=mixture.get("prefix", str) or "model.layers",
        mlp=mixture.get("mlp", str) or "mlp",
        width=config.get("hidden_size", int),
        gates=_source(path, gates) if config.get("training", bool) is False else _local(path, gates),
        dataset=_local(path, dataset) if dataset else None,
        learning_rate=config.positive("lr", float, 1e-3),
        epochs=config.positive("epochs", int, 100),
        batch_size=config.positive("batch_size", int, 4),
        loss_csv=_local(path, loss_csv) if loss_csv else None,
    )


def _table(parent: Settings, name: str) -> Settings:
    table = Settings(parent.table(name), parent.where)
    for key in sorted(table.values.keys() - _KEYS[name]):
        raise parent.invalid(f"the table {name} has no key {key!r}; it takes {', '.join(sorted(_KEYS[name]))}")
    return table


def _local(config: Path, name: str) -> Path:
    """Beside the config, unless it exists only from the working directory, as mistral.rs would have it."""
    given = local_path(name)
    beside = local_path(config.parent / given)
    return given if given.exists() and not beside.exists() else beside


def _source(config: Path, name: str) -> str | Path:
    path = _local(config, name)
    return name if parse_hub_id(name) and not path.exists() else path
