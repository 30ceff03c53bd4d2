"""What to load on a cluster, checked before anything starts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

from pronk.api.adapters import check_source
from pronk.api.options import LoadOptions
from pronk.api.placement import GPU_BACK_ENDS, parse_device
from pronk.api.runners import settings_from
from pronk.errors import OptionError

_PATHS = {
    *("tokenizer", "merge", "topology", "imatrix", "calibration"),
    *("adapters", "xlora", "xlora_order", "anymoe", "draft"),
}


@dataclass(frozen=True)
class Plan:
    source: str | Path
    options: LoadOptions  # for each worker
    replicas: int
    stages: int
    stall_seconds: int
    template: str | Path | None  # only the front applies it

    @classmethod
    def checked(cls, source: str | Path, replicas: int, stages: int, stall_seconds: int, options: LoadOptions) -> Self:
        for name, count in {"replicas": replicas, "stages": stages, "stall_seconds": stall_seconds}.items():
            if not isinstance(count, int) or count < 1:
                raise OptionError(f"{name} must be a positive whole number, not {count!r}", name)
        settings_from(options, None)
        if options.get("device_layers") is not None and stages > 1:
            raise OptionError("device_layers cannot go with stages, which place the layers themselves", "device_layers")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        given |= {name: anchored(given[name]) for name in _PATHS & given.keys()}
        if template := options.get("template"):
            given["template"] = "chatml"  # so that workers need neither its file, nor the model's own to be sound
        if given.get("device", "auto") == "auto":
            given["device"] = "cpu"  # a GPU has to be reserved, so it has to be asked for
        source = anchored(check_source(source, "source"))
        return cls(source, cast(LoadOptions, given), replicas, stages, stall_seconds, template)

    @property
    def needs_gpu(self) -> bool:
        return parse_device(self.options["device"]).back_end in GPU_BACK_ENDS


def anchored(value: Any) -> Any:
    """With paths made absolute, since workers have another working folder. Hub ids and names stay as they are."""
    if isinstance(value, Mapping):
        return {name: anchored(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(anchored, value))
    try:
        return Path(value).absolute() if value and Path(value).exists() else value
    except (OSError, TypeError):  # loading will name what is wrong with it
        return value
