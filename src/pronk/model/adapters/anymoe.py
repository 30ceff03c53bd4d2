"""AnyMoE: chosen layers get a feed-forward from each of several fine-tunes, and a gate that picks one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pronk.errors import ModelFileError, UnsupportedError
from pronk.formats.adapter_files import locate_folder
from pronk.formats.safetensors import read_safetensors
from pronk.formats.safetensors_writer import write_safetensors
from pronk.model.adapters.anymoe_config import AnyMoeConfig
from pronk.model.adapters.fit import Floats, check_shape, checked_values
from pronk.model.adapters.merge import merge_linear
from pronk.model.adapters.read import read_updates
from pronk.model.checkpoint import Checkpoint, open_checkpoint
from pronk.model.parts import Decoder, FeedForward, Linear, Mixture, find, rewrite
from pronk.model.quantize import WIDENED, place
from pronk.quant.encode import convert
from pronk.quant.tensor import Tensor

GATE_FILE = "gate.safetensors"

Gates = Mapping[int, tuple[Floats, Floats]]  # for each layer: weight [experts, width] and bias [experts]
Expert = Callable[[Linear], Linear]  # from one of the base's maps to the expert's


def chosen_blocks(config: AnyMoeConfig, decoder: Decoder) -> dict[int, FeedForward]:
    """The feed-forwards that become mixtures, by layer, once the config is seen to fit the model."""
    if config.width not in (None, decoder.width):
        raise config.invalid(f"hidden_size is {config.width}, but this model's is {decoder.width}")
    blocks = {}
    for index in sorted(set(config.layers)) or range(len(decoder.layers)):
        if index >= len(decoder.layers):
            raise config.invalid(f"layers includes {index}, but this model's last is {len(decoder.layers) - 1}")
        if not isinstance(block := decoder.layers[index].feed_forward, FeedForward):
            raise UnsupportedError(f"{config.path}: AnyMoE needs a dense base, but this one already has experts")
        if not block.up.module.startswith(stated := f"{config.prefix}.{index}.{config.mlp}."):
            raise config.invalid(f"prefix and mlp give {stated}*, but this model has {block.up.module}")
        blocks[index] = block
    return blocks


def build_mixture(checkpoint: Checkpoint, decoder: Decoder, config: AnyMoeConfig, threads: int | None) -> Decoder:
    blocks = chosen_blocks(config, decoder)
    gates = read_gates(config, list(blocks), decoder.width)
    experts: list[Expert] = [lambda linear: linear]
    for source in config.experts:
        is_whole = config.lora is None
        experts.append(_whole_model(source) if is_whole else _adapter(source, checkpoint, config, blocks, threads))
    layers = list(decoder.layers)
    for index, block in blocks.items():
        module = f"moe_gate.{index}"
        weight, bias = (Tensor.from_floats(module, values) for values in gates[index])
        router = Linear("ffn_gate_inp", index, module, weight, bias)
        mixture = Mixture(router, _alike(block, experts, threads), top_k=1, renormalise=True, averaged=True)
        layers[index] = replace(layers[index], feed_forward=mixture)
    return replace(decoder, layers=tuple(layers))


def _whole_model(source: str | Path) -> Expert:
    theirs = {place(linear): linear for linear in find(open_checkpoint(source).decoder, Linear)}

    def expert(ours: Linear) -> Linear:
        if (linear := theirs.get(place(ours))) is None or bool(linear.bias) != bool(ours.bias):
            raise ModelFileError(f"{source}: made for another base: it has nothing like {ours.module}")
        check_shape(linear.weight, ours.weight.shape, str(source))
        return linear

    return expert


def _adapter(
    source: str | Path,
    checkpoint: Checkpoint,
    config: AnyMoeConfig,
    blocks: Mapping[int, FeedForward],
    threads: int | None,
) -> Expert:
    updates = read_updates(source, checkpoint, config.lora)
    tails = tuple(f".{target}" for target in config.lora_targets)
    linears = [each for each in find(tuple(blocks.values()), Linear) if not tails or each.module.endswith(tails)]
    used = {each: updates[place(each)] for each in linears if place(each) in updates}
    if not used:
        raise ModelFileError(f"{source}: changes none of the feed-forward maps that {config.path} chooses")
    return lambda linear: merge_linear(linear, [(used[linear], 1.0)], 1.0, threads) if linear in used else linear


def _alike(block: FeedForward, experts: Sequence[Expert], threads: int | None) -> tuple[FeedForward, ...]:
    """Each expert's block. Kernels want one format for a role, so all take the finest that any has."""
    versions = {}
    for ours in find(block, Linear):
        linears = [expert(ours) for expert in experts]
        forms = [WIDENED.get(linear.weight.format, linear.weight.format) for linear in linears]
        finest = max(forms, key=lambda form: form.bits_per_value)
        versions[ours] = [
            replace(linear, weight=convert(linear.weight, finest, threads=threads), expert=n)
            for n, linear in enumerate(linears)
        ]

    def block_of(n: int) -> FeedForward:
        return rewrite(block, Linear, lambda ours: versions[ours][n])

    return tuple(map(block_of, range(len(experts))))


def read_gates(config: AnyMoeConfig, layers: Sequence[int], width: int) -> Gates:
    folder = config.gates if isinstance(config.gates, Path) else locate_folder(config.gates, GATE_FILE.__eq__)
    if not (path := folder / GATE_FILE).exists():
        raise ModelFileError(f"{path}: no such file; train the gates with `pronk moe train {config.path}`")
    tensors, n_experts = read_safetensors(path), len(config.experts) + 1

    def take(name: str, *shape: int) -> Floats:
        if name not in tensors:
            raise ModelFileError(f"{path}: tensor {name!r} is missing; were these gates trained for other layers?")
        return checked_values(tensors[name], shape, str(path))

    return {n: (take(f"moe_gate.{n}.weight", n_experts, width), take(f"moe_gate.{n}.bias", n_experts)) for n in layers}


def write_gates(gates: Gates, folder: Path) -> None:
    tensors: dict[str, Floats] = {}
    for layer, (weight, bias) in gates.items():
        tensors |= {f"moe_gate.{layer}.weight": weight, f"moe_gate.{layer}.bias": bias}
    write_safetensors(folder / GATE_FILE, tensors)
