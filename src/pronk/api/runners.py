"""Build the Runner that the options ask for."""

import logging
from dataclasses import replace

from pronk.api.budget import memory_limit_of, within_budget
from pronk.api.options import LoadOptions, check_options
from pronk.api.placement import CPU, Device, Placement, place
from pronk.api.progress import slow_progress
from pronk.backends.common.chain import ChainRunner
from pronk.backends.common.settings import KvType, Settings
from pronk.errors import DeviceMemoryError, OptionError
from pronk.model.parts import Decoder
from pronk.model.runner import Runner

_KV_NAMES = {"float32": "f32", "float16": "f16", "int8": "q8", "q8_0": "q8"}
_CUDA_STEP_TOKENS = 1024  # fewer do not fill a large card; through WebGPU, a step so long could trip a watchdog


def settings_from(options: LoadOptions, longest_context: int | None) -> Settings:
    check_options(options)
    context = options.get("context")
    if context and longest_context and context > longest_context:
        raise OptionError(f"context {context:,} is more than the {longest_context:,} that the model allows", "context")
    kv_type, limit = _kv_type(options.get("kv_type")), memory_limit_of(options)
    return Settings(context, options.get("threads"), kv_type, options.get("cache_tokens"), memory_limit=limit)


def _kv_type(name: str | None) -> KvType | None:
    if name is None:
        return None
    try:
        return KvType(_KV_NAMES.get(str(name).lower(), str(name).lower()))
    except ValueError:
        raise OptionError(f"kv_type must be f32, f16 or q8, not {name!r}", "kv_type") from None


def make_runner(decoder: Decoder, settings: Settings, options: LoadOptions, progress: bool | None) -> Runner:
    placement = place(decoder, settings, options)
    while True:
        try:
            return _chain(decoder, settings, placement, progress)
        except DeviceMemoryError:  # other programs may hold some of a card's memory
            gpu, layers = placement.stages[0]
            if not placement.is_fitted or len(layers) == 1:
                raise
        placement = Placement.fitted(gpu, len(layers) * 3 // 4, len(decoder.layers))


def _chain(decoder: Decoder, settings: Settings, placement: Placement, progress: bool | None) -> Runner:
    if settings.memory_limit and len(placement.on_cpu) > 1:
        raise OptionError("under a memory_limit, the CPU's layers must be one unbroken range", "memory_limit")
    if all(device.back_end == "cuda" for device, _ in placement.stages):
        settings = replace(settings, max_tokens=_CUDA_STEP_TOKENS)
    stages = {
        layers.start: stage_runner(decoder, replace(settings, layers=layers), device, progress)
        for device, layers in placement.stages
        if layers not in placement.on_cpu
    }
    settings = within_budget(decoder, settings, placement.on_cpu)  # the CPU takes what memory they have left
    for layers in placement.on_cpu:
        stages[layers.start] = stage_runner(decoder, replace(settings, layers=layers), CPU, progress)
    if placement.is_fitted and len(stages) > 1:
        gpu, layers = placement.stages[0]
        logging.getLogger("pronk").warning("%s holds %d layers; the CPU runs the rest.", gpu, len(layers))
    return ChainRunner([stages[start] for start in sorted(stages)]) if len(stages) > 1 else stages[0]


def stage_runner(decoder: Decoder, settings: Settings, device: Device, progress: bool | None) -> Runner:
    """One range of layers on one device."""
    with slow_progress("Loading", progress) as report:
        match device.back_end:
            case "reference":
                from pronk.backends.reference.runner import ReferenceRunner

                if settings.memory_limit:
                    raise OptionError("the reference back end cannot keep to a memory_limit", "memory_limit")
                return ReferenceRunner(decoder, settings)
            case "webgpu":
                from pronk.api.gpu_trial import fault_of
                from pronk.backends.webgpu.runner import WebGpuRunner

                if fault := fault_of(device.index):
                    logging.getLogger("pronk").warning("%s, so do not trust its results.", fault)
                return WebGpuRunner(decoder, settings, report, device.index)
            case "cuda":
                from pronk.backends.cuda.runner import CudaRunner

                return CudaRunner(decoder, settings, report, device.index)
        from pronk.backends.cpu.runner import CpuRunner

        return CpuRunner(decoder, settings, report)
