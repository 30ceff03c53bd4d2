"""From any adapter source to what a request can use."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pronk.errors import ModelFileError, UnsupportedError
from pronk.formats.adapter_files import locate_adapter
from pronk.model.adapters.fit import Updates
from pronk.model.adapters.gguf import read_gguf_adapter
from pronk.model.adapters.lora import Adapter
from pronk.model.adapters.peft import read_peft
from pronk.model.checkpoint import Checkpoint
from pronk.model.parts import Decoder, Linear, find


def read_updates(source: str | Path, checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None) -> Updates:
    """`source` is a PEFT folder, a GGUF file or a hub id. `overrides` replace keys of PEFT's config."""
    path = locate_adapter(source)
    updates = (
        read_peft(path, checkpoint.decoder, overrides or {}) if path.is_dir() else read_gguf_adapter(path, checkpoint)
    )
    if not updates:
        raise ModelFileError(f"{path}: holds no LoRA weights")
    return updates


def as_adapter(updates: Updates, decoder: Decoder, source: str | Path) -> Adapter:
    """For the decoder that will run, which may have experts where the checkpoint has none."""
    by_site = {(role, layer): update for (role, layer, _), update in updates.items()}
    for linear in find(decoder, Linear):
        if linear.expert is not None and linear.site in by_site:
            raise UnsupportedError(f"{source}: changes {linear.module}, an expert's weights, so it can only be merged")
    return Adapter(by_site)
