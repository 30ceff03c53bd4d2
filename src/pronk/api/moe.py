"""Train an AnyMoE's gates: one pass of the base model over the prompts, then a small regression."""

import csv
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from pronk.api.adapters import check_source
from pronk.api.options import WeightOptions, check_options
from pronk.api.runners import settings_from
from pronk.api.weights import checkpoint_of, prepare_decoder
from pronk.backends.common.settings import Settings
from pronk.backends.cpu.runner import CpuRunner
from pronk.errors import ContextError, NumericError, OptionError
from pronk.formats.expert_rows import ExpertRow, read_expert_rows
from pronk.model.adapters.anymoe import GATE_FILE, chosen_blocks, write_gates
from pronk.model.adapters.anymoe_config import read_config
from pronk.model.adapters.fit import Floats
from pronk.model.adapters.gates import choose_experts, train_gates
from pronk.model.checkpoint import Checkpoint
from pronk.model.parts import Decoder
from pronk.model.runner import PAGE_SIZE, Batch, Chunk
from pronk.text.chat import ChatTemplate


@dataclass(frozen=True)
class GateReport:
    path: Path  # of the gates
    layers: tuple[int, ...]
    losses: Floats  # [epochs, layers]
    n_trained: int
    n_held_out: int
    accuracy: Floats | None  # [layers]: the share of held-out prompts that each gate sends to their expert


def train_moe(
    config: str | Path,
    *,
    model: str | Path | None = None,
    held_out: float = 0.2,
    progress: bool | None = None,
    **options: Unpack[WeightOptions],
) -> GateReport:
    """Train the gates that `config` describes and save them. `model` replaces the base that its [model] names.

    The share `held_out` of each expert's prompts is kept from training, to measure accuracy.
    """
    moe = read_config(check_source(config, "config"))
    check_options(options)
    if not (isinstance(held_out, int | float) and 0 <= held_out < 1):
        raise OptionError(f"held_out must be at least 0 and below 1, not {held_out}", "held_out")
    if not (source := model or moe.base):
        raise moe.invalid("names no base model; add model_id under [model]")
    if not moe.dataset:
        raise moe.invalid("[anymoe] needs dataset_csv or dataset_json to train on")
    rows = read_expert_rows(moe.dataset, len(moe.experts) + 1)
    checkpoint = checkpoint_of(source, options)
    layers, prompts = tuple(chosen_blocks(moe, checkpoint.decoder)), _encode(rows, checkpoint)
    settings, folder = settings_from({"threads": options.get("threads")}, checkpoint.decoder.context), Path(moe.gates)
    experts = np.array([row.expert for row in rows])
    tests = _hold_out(experts, held_out)
    hide = None if progress is None else not progress
    try:
        for parent in filter(None, (folder, moe.loss_csv and moe.loss_csv.parent)):  # fail before the work, not after
            parent.mkdir(parents=True, exist_ok=True)
        decoder = prepare_decoder(checkpoint, options, progress)
        with tqdm(desc="Reading prompts", total=sum(map(len, prompts)), unit="tok", leave=False, disable=hide) as bar:
            means = _mean_inputs(decoder, settings, layers, prompts, bar.update)
        losses: list[Floats] = []
        with tqdm(desc="Training gates", total=moe.epochs, unit="epoch", leave=False, disable=hide) as bar:

            def after_epoch(loss: Floats) -> None:
                losses.append(loss)
                bar.set_postfix(loss=loss.mean(), refresh=False)
                bar.update()

            weights, biases = train_gates(
                means[:, ~tests],
                experts[~tests],
                len(moe.experts) + 1,
                learning_rate=moe.learning_rate,
                epochs=moe.epochs,
                batch_size=moe.batch_size,
                after_epoch=after_epoch,
            )
        if not np.isfinite(biases).all():
            raise NumericError(f"{moe.path}: training gave NaN or infinity; try a lower lr")
        write_gates(dict(zip(layers, zip(weights, biases, strict=True), strict=True)), folder)
        if moe.loss_csv:
            _write_losses(moe.loss_csv, layers, losses)
    except OSError as error:
        raise OptionError(f"{error.filename or folder}: {error.strerror}") from None
    accuracy = (choose_experts(means[:, tests], weights, biases) == experts[tests]).mean(1) if tests.any() else None
    return GateReport(folder / GATE_FILE, layers, np.array(losses), int((~tests).sum()), int(tests.sum()), accuracy)


def _encode(rows: Sequence[ExpertRow], checkpoint: Checkpoint) -> list[list[int]]:
    """Each prompt is one user message, or plain text if the model has no chat template."""
    tokenizer, context = checkpoint.load_tokenizer(), checkpoint.decoder.context
    template, prompts = ChatTemplate.resolve(tokenizer), []
    for row in rows:
        try:
            if template:
                prompts.append(template.encode([{"role": "user", "content": row.prompt}]))
            else:
                prompts.append(tokenizer.encode(row.prompt, bos=tokenizer.adds_bos, special=False))
        except OptionError as error:
            raise OptionError(f"{row.place}: {error}") from None
        if not 0 < len(prompts[-1]) <= context:
            raise ContextError(f"{row.place}: the prompt has {len(prompts[-1]):,} tokens, but {context:,} is the most")
    return prompts


def _hold_out(experts: NDArray[np.intp], share: float) -> NDArray[np.bool_]:
    rng, held = np.random.default_rng(0), np.zeros(len(experts), bool)
    for expert in np.unique(experts):
        own = rng.permutation(np.flatnonzero(experts == expert))
        held[own[: int(share * len(own))]] = True
    return held


def _mean_inputs(
    decoder: Decoder,
    settings: Settings,
    layers: Sequence[int],
    prompts: list[list[int]],
    report: Callable[[int], object],
) -> Floats:
    """[layers, prompts, width]: the mean over each prompt of what enters each layer's feed-forward."""
    longest, norms = max(map(len, prompts)), [decoder.layers[index].feed_forward_norm for index in layers]
    settings = replace(
        settings,
        context=longest,
        cache_tokens=longest + PAGE_SIZE + settings.max_tokens * PAGE_SIZE,
        max_outputs=settings.max_tokens,
        layers=range(max(layers) + 1),
    )
    runner = CpuRunner(decoder, settings, watch=norms)
    sums = np.zeros((len(layers), len(prompts), decoder.width))
    for chunks in _batches(prompts, runner):
        runner.submit(Batch(chunks, want_hidden=True))
        ends = np.cumsum([0, *(len(chunk.tokens) for chunk in chunks)])
        for total, norm in zip(sums, norms, strict=True):
            inputs = runner.watched(norm)[: ends[-1]]
            total[[chunk.sequence for chunk in chunks]] += np.add.reduceat(inputs, ends[:-1], dtype=np.float64)
        report(int(ends[-1]))
    return np.asarray(sums / [[len(prompt)] for prompt in prompts], np.float32)


def _batches(prompts: list[list[int]], runner: CpuRunner) -> Iterator[list[Chunk]]:
    """As many whole prompts as fit a step. A longer one takes several steps alone."""
    spec, first_page, room = runner.spec, 0, runner.spec.max_tokens
    chunks: list[Chunk] = []
    for number, prompt in enumerate(prompts):
        if chunks and len(prompt) > room:
            yield chunks
            chunks, first_page, room = [], 0, spec.max_tokens
        pages = array("i", range(first_page, first_page := first_page + -(-len(prompt) // PAGE_SIZE)))
        is_long = len(prompt) > (spec.short_context or spec.context)
        for start in range(0, len(prompt), spec.max_tokens):
            if start:
                yield chunks
            tokens = prompt[start : start + spec.max_tokens]
            chunk = Chunk(number, tokens, start, [pages] * len(spec.cache_groups), len(tokens), is_long)
            chunks = [chunk] if start else [*chunks, chunk]
        room -= len(prompt)
    yield chunks


def _write_losses(path: Path, layers: Sequence[int], losses: Sequence[Floats]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["epoch", *(f"layer {layer}" for layer in layers)])
        writer.writerows([epoch, *(f"{value:.6g}" for value in loss)] for epoch, loss in enumerate(losses, 1))
