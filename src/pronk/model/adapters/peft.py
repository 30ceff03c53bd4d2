"""LoRA adapters as PEFT saves them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pronk.errors import ModelFileError, UnsupportedError
from pronk.formats.adapter_files import PEFT_CONFIG, PEFT_WEIGHTS
from pronk.formats.json_file import read_object
from pronk.formats.safetensors import read_safetensors
from pronk.model.adapters.fit import Factors, Updates, check_shape, fit, float_pieces, linears_by
from pronk.model.parts import Decoder
from pronk.model.settings import Settings
from pronk.quant.tensor import Tensor

_TENSOR = re.compile(
    r"(?:base_model\.(?:lora_model\.)?model\.)?(?P<module>.+?)\.(?:lora_(?:embedding_)?(?P<factor>A|B|magnitude_vector)(?:\.weight)?"
    r"|(?:base_layer\.)?weight)"
)
_PASSED_OVER = re.compile(
    r"\b(vision_tower|multi_modal_projector)\."
    r"|^base_model\.(internal_xlora_classifier|lora_model(?!.*\.lora_))"  # saved with each adapter of an X-LoRA
)

# Every other key must be empty or false, so that a variant which PEFT adds later is refused too.
_HONOURED = {"r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"}
_SHOWN_BY_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_INERT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
_CHOICES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others alter the base
}


def read_peft(folder: Path, decoder: Decoder, overrides: Mapping[str, Any]) -> Updates:
    config = Settings({**read_object(folder / PEFT_CONFIG), **overrides}, str(folder / PEFT_CONFIG))
    _refuse_variants(config)
    where, linears = str(folder / PEFT_WEIGHTS), linears_by(decoder, lambda linear: linear.module)
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in read_safetensors(where).items():
        if _PASSED_OVER.search(name):
            continue
        match = _TENSOR.fullmatch(name.replace("language_model.", "", 1))
        if not match or match["module"] not in linears:
            raise ModelFileError(f"{where}: this model has no place for tensor {name!r}; is it for another base?")
        if match["factor"]:
            modules[match["module"]][match["factor"]] = tensor
        else:
            _check_is_copy(tensor, linears[match["module"]][0].weight, where)

    ranks, alphas = _Patterned(config, "r", "rank_pattern"), _Patterned(config, "lora_alpha", "alpha_pattern")
    needed = {"A", "B", "magnitude_vector"} if config.get("use_dora", bool) else {"A", "B"}
    updates: Updates = {}
    for module, stored in modules.items():
        for factor in sorted(needed ^ stored.keys()):
            cause = "is missing" if factor in needed else "is there, but use_dora is false"
            raise ModelFileError(f"{where}: lora_{factor} of {module} {cause}")
        if not (rank := ranks.of(module)) or stored["A"].shape[0] != rank:
            raise config.invalid(f"gives {module} rank {rank:g}, but its lora_A is {list(stored['A'].shape)}")
        scale = alphas.of(module) / (rank**0.5 if config.get("use_rslora", bool) else rank)
        factors = Factors(stored["A"], stored["B"], scale, stored.get("magnitude_vector"))
        updates |= fit(factors, linears[module], decoder, where)
    return updates


def _refuse_variants(config: Settings) -> None:
    if config.raw("peft_type") == "XLORA":
        raise config.invalid("this is an X-LoRA, not one adapter; load it with the xlora option")
    for key, allowed in _CHOICES.items():
        config.refuse_unless(key, *allowed)
    for key in sorted(config.values.keys() - _HONOURED - _SHOWN_BY_TENSORS - _INERT - _CHOICES.keys()):
        config.refuse_unless(key, False, [], {})


class _Patterned:
    """A number that a table of regular expressions may replace for some modules."""

    def __init__(self, config: Settings, key: str, table: str) -> None:
        self._default = 8.0 if (value := config.get(key, float)) is None else value
        numbers = Settings(config.table(table), f"{config.where}: {table}")
        try:
            self._numbers = {re.compile(rf"(.*\.)?({each})"): numbers.get(each, float) for each in numbers.values}
        except re.error as error:
            raise config.invalid(f"{table} has a key that is not a regular expression: {error}") from None

    def of(self, module: str) -> float:
        matches = (number for pattern, number in self._numbers.items() if pattern.fullmatch(module))
        return next((number for number in matches if number is not None), self._default)


def _check_is_copy(saved: Tensor, base: Tensor, where: str) -> None:
    """PEFT saves the whole embedding and head beside an adapter that targets them, changed or not."""
    check_shape(saved, base.shape, where)
    rounding = max(0.01, 6 / 2**base.format.bits_per_value)  # well above what the base's format loses
    for (_, ours), (_, theirs) in zip(float_pieces(base), float_pieces(saved), strict=True):
        if (np.linalg.norm(ours - theirs, axis=1) > rounding * np.linalg.norm(theirs, axis=1) + 1e-4).any():
            raise UnsupportedError(
                f"{where}: tensor {saved.name!r} replaces the base's weights, which is not supported"
            )
