"""LoRA adapters as llama.cpp's converter writes them."""

from pathlib import Path

from pronk.errors import ModelFileError
from pronk.formats.gguf import read_gguf
from pronk.model.adapters.fit import Factors, Updates, fit, is_embedding, linears_by
from pronk.model.checkpoint import Checkpoint
from pronk.model.parts import Linear
from pronk.model.settings import Settings
from pronk.model.weights import interleaved_order
from pronk.quant.tensor import Tensor


def read_gguf_adapter(path: Path, checkpoint: Checkpoint) -> Updates:
    file, architecture, decoder = read_gguf(path), checkpoint.architecture, checkpoint.decoder
    metadata = Settings(file.metadata, str(path), gguf_prefix="")
    if metadata.raw("general.type") != "adapter":
        raise metadata.invalid("not an adapter")
    metadata.refuse_unless("adapter.type", "lora")
    metadata.refuse_unless("adapter.alora.invocation_tokens")
    if (made_for := metadata.get("general.architecture", str)) != architecture.gguf_name:
        raise metadata.invalid(
            f"made for another base: it is for {made_for}, but this model is {architecture.gguf_name}"
        )

    def stored_name(linear: Linear) -> str:
        if linear.layer is None:
            return f"{linear.role}.weight"
        role = architecture.gguf_names.get(linear.role, linear.role)
        return f"blk.{linear.layer}.{role}{'' if linear.expert is None else '_exps'}.weight"

    linears, alpha = linears_by(decoder, stored_name), metadata.get("adapter.lora.alpha", float)
    updates: Updates = {}
    for name, a in file.tensors.items():
        stem, _, factor = name.rpartition(".")
        if stem not in linears or factor not in ("lora_a", "lora_b"):
            raise metadata.invalid(f"this model has no place for tensor {name!r}; is it for another base?")
        if not {f"{stem}.lora_a", f"{stem}.lora_b"} <= file.tensors.keys():
            raise metadata.invalid(f"{stem} needs both lora_a and lora_b")
        if factor == "lora_b":
            continue
        parts, b = linears[stem], file.tensors[f"{stem}.lora_b"]
        scale = alpha / b.n_columns if alpha else 1.0
        if is_embedding(parts[0]):
            a = Tensor.from_floats(a.name, a.to_floats().T)
        fits = b.n_rows == parts[0].weight.n_rows  # `fit` reports any other shape
        if fits and architecture.gguf_interleaves and parts[0].role in ("attn_q", "attn_k"):
            b = b.reorder_rows(interleaved_order(b.n_rows, checkpoint.config.head_size).argsort())
        if parts[0].expert is None:
            updates |= fit(Factors(a, b, scale), parts, decoder, str(path))
        else:
            for n, part in enumerate(parts):
                factors = Factors(_expert(a, n, len(parts), path), _expert(b, n, len(parts), path), scale)
                updates |= fit(factors, [part], decoder, str(path))
    return updates


def _expert(stack: Tensor, n: int, n_experts: int, path: Path) -> Tensor:
    if stack.shape[:-2] != (n_experts,):
        raise ModelFileError(f"{path}: tensor {stack.name!r} is {list(stack.shape)}, but there are {n_experts} experts")
    return stack.slice_rows(n * stack.shape[1], stack.shape[1])
