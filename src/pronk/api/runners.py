"""Choose a back end and build its Runner."""

from pronk.api.options import LoadOptions
from pronk.api.progress import slow_progress
from pronk.backends.common.settings import KvType, Settings
from pronk.errors import OptionError
from pronk.model.parts import Decoder
from pronk.model.runner import Runner

_KV_NAMES = {"float32": "f32", "float16": "f16", "int8": "q8", "q8_0": "q8"}
_MOST = {"threads": 1024, "context": 1 << 24, "cache_tokens": 1 << 30}


def settings_from(options: LoadOptions, decoder: Decoder) -> Settings:
    for name, most in _MOST.items():
        value = options.get(name)
        if value is not None and not (isinstance(value, int) and 0 < value <= most):
            raise OptionError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}", name)
    context = options.get("context")
    if context and context > decoder.context:
        raise OptionError(
            f"context {context:,} is more than the {decoder.context:,} that the model is made for", "context"
        )
    return Settings(context, options.get("threads"), _kv_type(options.get("kv_type")), options.get("cache_tokens"))


def _kv_type(name: str | None) -> KvType | None:
    if name is None:
        return None
    try:
        return KvType(_KV_NAMES.get(str(name).lower(), str(name).lower()))
    except ValueError:
        raise OptionError(f"kv_type must be f32, f16 or q8, not {name!r}", "kv_type") from None


def make_runner(decoder: Decoder, settings: Settings, options: LoadOptions, progress: bool | None) -> Runner:
    device = options.get("device", "auto")
    if device == "reference":
        from pronk.backends.reference.runner import ReferenceRunner

        return ReferenceRunner(decoder, settings)
    if device not in ("auto", "cpu"):
        raise OptionError(f"device must be auto, cpu or reference, not {device!r}", "device")
    from pronk.backends.cpu.runner import CpuRunner

    with slow_progress("Loading", progress) as report:
        return CpuRunner(decoder, settings, report)
