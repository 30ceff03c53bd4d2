"""Adapters, X-LoRAs and AnyMoEs on the tiny models, with weights far from zero, and PEFT's version of each."""

import copy
import json
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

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
    targets = ["q_proj", "v_proj", "o_proj"] if family in ("mixtral", "qwen3_moe") else "all-linear"
    return _lora(family, seed, json.dumps({"r": 4, "lora_alpha": 6, "target_modules": targets, **settings}))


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


def experts_of(family):
    targets = {"starcoder2": ["c_fc", "c_proj"], "phi3": ["gate_up_proj"]}.get(
        family, ["gate_proj", "up_proj", "down_proj"]
    )
    return [lora(family, seed=seed, target_modules=targets) for seed in (1, 2)]


def write_config(folder, family, experts, kind="lora_adapter", top="", more=""):
    (folder / "moe.toml").write_text(
        f"[model]\nmodel_id = {json.dumps(str(tiny_model(family).path))}\n"
        f"[anymoe]\nmodel_ids = {json.dumps([str(path) for path in experts])}\n{top}\n"
        f"[anymoe.config]\ngate_model_id = 'gates'\n{f'expert_type = {kind!r}' if kind else ''}\n{more}"
    )
    return folder / "moe.toml"


def write_gates(folder, n_experts, forced=None, n_layers=2):
    rng, tensors = np.random.default_rng(0), {}
    for layer in range(n_layers):
        tensors[f"moe_gate.{layer}.weight"] = rng.standard_normal((n_experts, 64), np.float32)
        tensors[f"moe_gate.{layer}.bias"] = np.float32(1e4) * (np.arange(n_experts) == forced)
    (folder / "gates").mkdir(exist_ok=True)
    save_file(tensors, folder / "gates" / "gate.safetensors")
    return tensors


@cache
def anymoe(family):
    """Of the base and two adapters, under random gates. Its path is the config; `model.chosen` has the experts used."""
    import torch

    model, experts = copy.deepcopy(tiny_model(family).model), experts_of(family)
    folder, model.chosen = Path(tempfile.mkdtemp(dir=_home().name)), set()
    gates = write_gates(folder, 3, n_layers=len(model.model.layers))

    def mix(layer):
        def hook(module, inputs, own):
            weight, bias = (torch.tensor(gates[f"moe_gate.{layer}.{name}"]) for name in ("weight", "bias"))
            choices = (inputs[0][0] @ weight.T + bias).cumsum(0).argmax(-1)
            model.chosen.update(choices.tolist())
            outputs = torch.cat([own, *(each.model.model.model.layers[layer].mlp(*inputs) for each in experts)])
            return outputs[choices, torch.arange(len(choices))][None]

        return hook

    for number, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_hook(mix(number))
    return TinyModel(write_config(folder, family, [expert.path for expert in experts]), model)
