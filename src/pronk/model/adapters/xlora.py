"""X-LoRA as plain data: adapters, and a classifier that weighs them anew for each token."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pronk.errors import ModelFileError, UnsupportedError
from pronk.formats.adapter_files import PEFT_CONFIG, PEFT_WEIGHTS, locate_folder
from pronk.formats.json_file import read_object
from pronk.formats.paths import local_path
from pronk.formats.safetensors import read_safetensors
from pronk.model.adapters.fit import Floats, checked_values, linears_by
from pronk.model.adapters.lora import Adapter, Blend
from pronk.model.adapters.read import as_adapter, read_updates
from pronk.model.checkpoint import Checkpoint
from pronk.model.parts import Decoder, Site
from pronk.model.settings import Settings
from pronk.model.softmax import softmax

_CONFIG, _CLASSIFIER = "xlora_config.json", "xlora_classifier.safetensors"
_CLASSIFIER_TENSOR = re.compile(r"(?:(?:inner|.*internal_xlora_classifier\.layers)\.(\d{1,6})|last)\.(weight|bias)")


@dataclass(frozen=True, eq=False)
class XLora:
    names: tuple[str, ...]
    blend: Blend  # the adapters, in the order of their names
    n_slots: int  # 1 if every adapted module has the same scalings
    layers: tuple[tuple[Floats, Floats], ...]  # the classifier's weights [out, in] and biases
    has_relu: bool  # after each layer but the last
    temperature: float | None  # of the softmax, if there is one
    top_k: int | None
    softmax_top_k: bool
    scaling_pass_value: float
    global_weight: float

    def scalings(self, logits: Floats) -> Floats:
        """From the classifier's rows to [tokens, slots, adapters]."""
        scalings = logits.reshape(len(logits), self.n_slots, len(self.names))
        return self._keep_top(softmax(scalings / np.float32(self.temperature)) if self.temperature else scalings)

    def scaling_pass_scalings(self, n_tokens: int) -> Floats:
        return self._keep_top(np.full((n_tokens, self.n_slots, len(self.names)), self.scaling_pass_value, np.float32))

    def _keep_top(self, scalings: Floats) -> Floats:
        if self.top_k:
            places = np.argsort(-scalings, axis=-1, kind="stable").argsort(axis=-1)
            scalings = np.where(places < self.top_k, scalings, np.float32(0))
        if self.softmax_top_k:
            with np.errstate(invalid="ignore"):  # where all are zero
                spread = softmax(np.where(scalings != 0, scalings, np.float32(-np.inf)))
            scalings = np.where(scalings != 0, spread, np.float32(0))
        return scalings * np.float32(self.global_weight)


def read_xlora(source: str | Path, ordering: str | Path | None, checkpoint: Checkpoint, decoder: Decoder) -> XLora:
    """From the xlora package's layout or PEFT's. `ordering` is one of mistral.rs's ordering files."""
    folder = locate_folder(source, lambda name: Path(name).name in (_CONFIG, _CLASSIFIER, PEFT_CONFIG, PEFT_WEIGHTS))
    is_peft = not (folder / _CONFIG).exists() and (folder / PEFT_CONFIG).exists()
    config_path, weights_path = (
        folder / n for n in ((PEFT_CONFIG, PEFT_WEIGHTS) if is_peft else (_CONFIG, _CLASSIFIER))
    )
    config = Settings(read_object(config_path), str(config_path))
    if is_peft and config.raw("peft_type") != "XLORA":
        raise config.invalid(f"peft_type is {config.raw('peft_type')!r}, so this is not an X-LoRA")
    order = Settings(read_object(local_path(ordering)) if ordering else {}, str(ordering))

    paths = Settings(config.raw("adapters") if isinstance(config.raw("adapters"), dict) else {}, config.where)
    if not (names := order.items("order", str) or tuple(paths.values) or config.items("adapters", str)):
        raise config.invalid("names no adapters")
    sources = [_find_adapter(folder, name, paths.get(name, str)) for name in names]
    adapters = [as_adapter(read_updates(each, checkpoint), decoder, each) for each in sources]
    for each, adapter in zip(sources, adapters, strict=True):
        if any(update.stretch is not None for update in adapter.updates.values()):
            raise UnsupportedError(f"{each}: X-LoRA is not defined for DoRA adapters")

    n_slots = 1
    if config.get("layerwise_scalings", bool):
        slots = _slots(checkpoint.decoder, adapters, order)
        n_slots = max(slots.values()) + 1
        adapters = [Adapter({s: replace(u, slot=slots[s]) for s, u in each.updates.items()}) for each in adapters]
    global_weight = config.get("global_scaling_weight", float)
    softmaxes = config.get("enable_softmax", bool) is not False
    return XLora(
        names=names,
        blend=Blend(tuple(adapters), (1.0,) * len(adapters)),
        n_slots=n_slots,
        layers=_read_classifier(weights_path, decoder.width, n_slots * len(names)),
        has_relu=config.get("enable_relu_and_dropout", bool) is not False,
        temperature=config.positive("softmax_temperature", float, 1.0) if softmaxes else None,
        top_k=config.get("top_k_lora", int),
        softmax_top_k=bool(config.get("enable_softmax_topk", bool)),
        scaling_pass_value=config.get("scaling_pass_value", float) or 0.0,
        global_weight=1.0 if global_weight is None else global_weight,
    )


def _find_adapter(folder: Path, name: str, stated: str | None) -> str | Path:
    """A subfolder comes first, since the stated path is usually one on the machine that did the training."""
    nearby = [folder / name, folder / "adapters" / name, *([folder / stated] if stated else [])]
    return next((path for path in nearby if local_path(path / PEFT_CONFIG).exists()), stated or nearby[0])


def _slots(decoder: Decoder, adapters: list[Adapter], order: Settings) -> Mapping[Site, int]:
    adapted = {site for adapter in adapters for site in adapter.updates}
    modules = [
        parts for parts in linears_by(decoder, lambda linear: linear.module).values() if parts[0].site in adapted
    ]
    names = [parts[0].module for parts in modules]
    stated = Settings(order.table("layers"), order.where)
    slots: dict[Site, int] = {}
    for parts, name in zip(modules, names, strict=True):
        slot = stated.get(name, int) if stated.values else _defined_at(name, names)
        if slot is None:
            raise order.invalid(f"layers gives no slot for {name}")
        slots |= {part.site: slot for part in parts}
    return slots


def _defined_at(module: str, modules: list[str]) -> int:
    """Slots follow the order in which transformers defines modules: ours, except that Phi-3 has o before qkv."""
    swapped = re.sub(r"\.(qkv|o)_proj$", lambda match: ".o_proj" if match[1] == "qkv" else ".qkv_proj", module)
    return modules.index(swapped if swapped in modules else module)


def _read_classifier(path: Path, width: int, n_outputs: int) -> tuple[tuple[Floats, Floats], ...]:
    stored = {}
    for name, tensor in read_safetensors(path).items():
        if not (match := _CLASSIFIER_TENSOR.fullmatch(name)):
            raise ModelFileError(f"{path}: tensor {name!r} is no part of an X-LoRA classifier")
        stored[int(match[1]) if match[1] else np.inf, match[2]] = tensor
    if not (numbers := sorted(number for number, kind in stored if kind == "weight")):
        raise ModelFileError(f"{path}: holds no X-LoRA classifier")
    layers = []
    for number in numbers:
        weight, bias = stored[number, "weight"], stored.get((number, "bias"))
        height = n_outputs if number == numbers[-1] else weight.shape[0]
        biases = checked_values(bias, (height,), str(path)) if bias else np.zeros(height, np.float32)
        layers.append((checked_values(weight, (height, width), str(path)), biases))
        width = height
    return tuple(layers)
