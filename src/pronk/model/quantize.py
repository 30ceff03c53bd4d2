"""Quantize a decoder as it loads: choose each matrix's format, and convert it when it is read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from pronk.errors import ModelFileError
from pronk.formats.imatrix import read_imatrix
from pronk.model.mixes import fallback, find_mix, wanted_format
from pronk.model.parts import Decoder, Linear, find, rewrite
from pronk.model.topology import Topology
from pronk.quant import formats as f
from pronk.quant.formats import WeightFormat
from pronk.quant.tensor import Tensor

Place: TypeAlias = tuple[str, int | None, int | None]
Importance: TypeAlias = Mapping[Place, NDArray[np.float32]]  # proportional to the mean square of each input column

_ROUTER = "ffn_gate_inp"  # tiny, and a small error there changes which experts run

# Formats without a kernel become the smallest one that adds under 2% to the error that they already have.
WIDENED: dict[WeightFormat, WeightFormat] = {
    f.TQ1_0: f.TQ2_0,
    f.IQ1_S: f.Q2_K,
    f.IQ1_M: f.IQ4_XS,
    f.IQ2_XXS: f.IQ4_XS,
    f.IQ2_XS: f.Q4_K,
    f.IQ2_S: f.Q5_K,
    f.IQ3_XXS: f.Q5_K,
    f.IQ3_S: f.Q6_K,
}


@dataclass(frozen=True)
class Choice:
    wanted: WeightFormat
    actual: WeightFormat

    @property
    def is_fallback(self) -> bool:
        return self.actual is not self.wanted


def place(linear: Linear) -> Place:
    """What names a matrix in every copy of its model, whatever the file or format."""
    return linear.role, linear.layer, linear.expert


def choose_formats(
    decoder: Decoder, *, to: str | None, topology: Topology | None = None, has_importance: bool = False
) -> dict[Linear, Choice]:
    """The format that `quantize` gives each matrix. No weight is read."""
    mix = None if to is None else find_mix(to)
    choices = {}
    for alike in _alike(decoder):
        first = alike[0]
        asked = [form for linear in alike if topology and (form := topology.format_of(linear))]
        if first.role == _ROUTER or not (asked or mix):
            for linear in alike:
                kept = WIDENED.get(linear.weight.format, linear.weight.format)
                choices[linear] = Choice(kept, kept)
            continue
        if mix and not asked:
            asked = [wanted_format(mix, first, decoder, has_importance)]
        wanted = max(asked, key=lambda form: form.bits_per_value)
        choices.update(dict.fromkeys(alike, Choice(wanted, fallback(wanted, first))))
    return {linear: choices[linear] for linear in find(decoder, Linear)}


def _alike(decoder: Decoder) -> Iterator[list[Linear]]:
    """Sets of matrices that must share a format: a tied head and embedding, and one role's experts in a layer."""
    sets = defaultdict(list)
    for linear in find(decoder, Linear):
        sets[linear.weight if linear.layer is None else (linear.role, linear.layer)].append(linear)
    yield from sets.values()


def quantize(
    decoder: Decoder,
    *,
    to: str | None,
    topology: Topology | None = None,
    importance: Importance | None = None,
    threads: int | None = None,
) -> Decoder:
    """A decoder whose matrices are encoded as they are read. Formats without a kernel are widened in any case."""
    choices = choose_formats(decoder, to=to, topology=topology, has_importance=bool(importance))
    changes = {linear: choice.actual for linear, choice in choices.items() if choice.actual is not linear.weight.format}
    if not changes:
        return decoder
    from pronk.quant.encode import convert  # brings in the compiler, which some back ends never need

    converted: dict[tuple[Tensor, WeightFormat], Tensor] = {}

    def change(linear: Linear) -> Linear:
        if linear not in changes:
            return linear
        if (key := (linear.weight, changes[linear])) not in converted:
            user = decoder.head if linear.weight is decoder.head.weight else linear
            converted[key] = convert(*key, importance=(importance or {}).get(place(user)), threads=threads)
        return replace(linear, weight=converted[key])

    return rewrite(decoder, Linear, change)


def load_importance(path: str | Path, decoder: Decoder) -> Importance:
    """Read an importance matrix and check that it was measured on a model of this shape."""
    by_name = _by_stored_name(decoder)
    importance = {}

    def mismatch(cause: str) -> ModelFileError:
        return ModelFileError(f"{path}: the importance matrix is for another model: {cause}")

    for name, sums in read_imatrix(path).items():
        if not (linears := by_name.get(name.removesuffix(".weight"))):
            raise mismatch(f"this one has no tensor {name!r}")
        n_experts, n_columns = len({linear.expert for linear in linears}), linears[0].weight.n_columns
        if len(sums) != n_experts * n_columns:
            raise mismatch(f"tensor {name!r} needs {n_experts * n_columns:,} values, not {len(sums):,}")
        for linear in linears:
            importance[place(linear)] = sums.reshape(n_experts, n_columns)[linear.expert or 0 if n_experts > 1 else 0]
    # Single tensors may be missing, but a whole layer means a shallower model.
    if missing := set(range(len(decoder.layers))) - {layer for _, layer, _ in importance}:
        name = decoder.layers[min(missing)].attention.q.weight.name
        raise mismatch(f"it has nothing for tensor {name!r} or the rest of that layer")
    return importance


def _by_stored_name(decoder: Decoder) -> dict[str, list[Linear]]:
    """The matrices whose input each name, GGUF's or Hugging Face's, stands for."""
    by_name = defaultdict(list)
    for linear in find(decoder, Linear):
        if linear.layer is None:
            is_head = linear.weight is decoder.head.weight
            by_name[linear.role] = by_name[linear.module] = [decoder.head if is_head else linear]
            continue
        names = [linear.role]
        if linear.expert is not None:
            names = [f"{linear.role}_exps", f"{linear.role}.{linear.expert}"]
        elif linear.role in ("attn_q", "attn_k", "attn_v"):
            names.append("attn_qkv")
        elif linear.role == "ffn_gate":
            names.append("ffn_up")  # the two may be fused under this name, and have the same input anyway
        for name in (linear.module, *(f"blk.{linear.layer}.{name}" for name in names)):
            by_name[name].append(linear)
    return by_name
