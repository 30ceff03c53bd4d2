"""What a model is and what loading it would take, found without reading its weights."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from pronk.api.budget import within_budget
from pronk.api.options import LoadOptions
from pronk.api.placement import Device, place
from pronk.api.quantizing import planned_formats
from pronk.api.runners import settings_from
from pronk.api.weights import change_weights, checkpoint_of
from pronk.backends.common.settings import Settings, weight_bytes
from pronk.model.checkpoint import Checkpoint
from pronk.model.parts import Decoder, Linear, find, rewrite
from pronk.model.runner import PAGE_SIZE
from pronk.quant.formats import WeightFormat
from pronk.quant.tensor import Tensor


@dataclass(frozen=True)
class TensorPlan:
    name: str
    shape: tuple[int, ...]
    stored: WeightFormat
    wanted: WeightFormat
    loaded: WeightFormat  # not the wanted one if the rows do not fill its blocks
    n_bytes: int  # once loaded


@dataclass(frozen=True)
class StagePlan:
    device: Device
    layers: range
    weight_bytes: int
    cache_bytes_per_token: int


@dataclass(frozen=True)
class Description:
    checkpoint: Checkpoint
    settings: Settings  # with the defaults filled in
    tensors: list[TensorPlan]
    stages: list[StagePlan]

    @property
    def n_parameters(self) -> int:
        return sum(self.parameters_by_format.values())

    @property
    def parameters_by_format(self) -> Counter[WeightFormat]:
        counts: Counter[WeightFormat] = Counter()
        for tensor in self.tensors:
            counts[tensor.loaded] += tensor.n_bytes // tensor.loaded.block_bytes * tensor.loaded.block
        return counts


def describe(source: str | Path, options: LoadOptions) -> Description:
    checkpoint = checkpoint_of(source, options)
    stored = change_weights(checkpoint, options, options.get("anymoe"))
    choices, loaded = planned_formats(stored, options), dict[Tensor, Tensor]()
    for linear, choice in choices.items():
        loaded.setdefault(linear.weight, replace(linear.weight, format=choice.actual))  # for its size; never read
    decoder = rewrite(stored, Linear, lambda linear: replace(linear, weight=loaded[linear.weight]))
    wanted = {linear.weight: choice.wanted for linear, choice in choices.items()}
    tensors = [
        TensorPlan(each.name, each.shape, each.format, wanted.get(each, each.format), after.format, after.n_bytes)
        for each in dict.fromkeys(find(stored, Tensor))
        for after in [loaded.get(each, each)]
    ]
    settings = settings_from(options, decoder.context)
    placement = place(decoder, settings, options)
    settings = within_budget(decoder, settings, placement.on_cpu)
    settings = replace(settings, context=settings.context or decoder.context, kv_type=settings.kv_type_of(decoder))
    stages = [_stage(decoder, settings, *stage) for stage in placement.stages]
    return Description(checkpoint, settings, tensors, stages)


def _stage(decoder: Decoder, settings: Settings, device: Device, layers: range) -> StagePlan:
    groups = replace(settings, layers=layers).spec_of(decoder).cache_groups
    return StagePlan(
        device, layers, weight_bytes(decoder, layers), sum(group.page_bytes for group in groups) // PAGE_SIZE
    )
