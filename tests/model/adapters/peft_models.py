"""Adapters and X-LoRAs made by PEFT on the tiny models, with weights far from zero."""

import copy
import json
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np

from tests.tiny import TinyModel, tiny_model

TOKENS = np.random.default_rng(0).integers(3, 300, 70).tolist()  # past two pages, and past every window


@cache
def _home():
    return tempfile.TemporaryDirectory(prefix="pronk-adapters-")


def _randomise(model, marker, seed):
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if marker in name:
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.data = parameter.data * (1 + 0.2 * noise) if "magnitude" in name else 0.12 * noise


def _saved(model):
    path = Path(tempfile.mkdtemp(dir=_home().name))
    model.eval().save_pretrained(path)
    return TinyModel(path, model)


def lora(family, seed=1, **settings):
    """Shared between tests, like `tiny_model`. `settings` are those of PEFT's LoraConfig."""
    return _lora(family, seed, json.dumps({"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **settings}))


@cache
def _lora(family, seed, settings):
    import peft

    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(task_type="CAUSAL_LM", **json.loads(settings))
        model = peft.get_peft_model(copy.deepcopy(tiny_model(family).model), config)
        _randomise(model, ".lora_", seed)
        return _saved(model)


def together(family, adapters):
    """PEFT with several adapters active, each a (folder, weight)."""
    import peft

    model = peft.PeftModel.from_pretrained(copy.deepcopy(tiny_model(family).model), adapters[0][0], "a0")
    for n, (path, _) in enumerate(adapters[1:], 1):
        model.load_adapter(path, f"a{n}")
    model.base_model.set_adapter([f"a{n}" for n in range(len(adapters))])
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            for n, (_, weight) in enumerate(adapters):
                module.set_scale(f"a{n}", weight)
    return TinyModel(None, model.eval())


def xlora(family, **settings):
    """Of three adapters. `settings` are those of PEFT's XLoraConfig."""
    return _xlora(family, json.dumps(settings))


@cache
def _xlora(family, settings):
    import peft

    base = copy.deepcopy(tiny_model(family).model)
    base.config.use_cache = False
    adapters = {str(n): str(lora(family, seed=n + 1, r=rank).path) for n, rank in enumerate((4, 4, 7))}
    config = peft.XLoraConfig(
        task_type="CAUSAL_LM", hidden_size=64, adapters=adapters, xlora_size=20, **json.loads(settings)
    )
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(base, config)
        _randomise(model, "internal_xlora_classifier", 0)
        return _saved(model)
