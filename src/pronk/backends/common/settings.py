"""What every runner is told at load, and the cache sizes that follow from it."""

from dataclasses import dataclass
from enum import Enum

from pronk.backends.common.memory import total_memory
from pronk.model.parts import Decoder, Layer, Linear, find
from pronk.model.runner import PAGE_SIZE, CacheGroup, RunnerSpec
from pronk.quant.formats import F32
from pronk.quant.tensor import Tensor

_ROOMY_CACHE_BYTES = 2 << 30
_ROOMY_CACHE_TOKENS = 1 << 18


class KvType(Enum):
    F32 = "f32"
    F16 = "f16"
    Q8 = "q8"  # bytes, with a float32 scale for each head and position

    @property
    def value_bytes(self) -> int:
        return {KvType.F32: 4, KvType.F16: 2, KvType.Q8: 1}[self]

    def head_bytes(self, head_size: int) -> int:
        """One head's key and value at one position."""
        return 2 * (head_size * self.value_bytes + 4 * (self is KvType.Q8))


@dataclass(frozen=True)
class Settings:
    """None stands for the default, which may depend on the model and the machine."""

    context: int | None = None
    threads: int | None = None
    kv_type: KvType | None = None
    cache_tokens: int | None = None  # positions that the KV cache holds, over all sequences
    max_tokens: int = 256  # in one step
    max_outputs: int = 64
    layers: range | None = None
    memory_limit: int | None = None  # bytes, for the whole process
    origin: str | None = None  # names the weights, if a copy on disk may be kept for later runs
    n_passes: int = 1  # over each token, each with pages of its own: X-LoRA makes two

    def layers_of(self, decoder: Decoder) -> range:
        return range(len(decoder.layers)) if self.layers is None else self.layers

    def kv_type_of(self, decoder: Decoder) -> KvType:
        exact = all(linear.weight.format is F32 for linear in find(decoder, Linear))
        return self.kv_type or (KvType.F32 if exact else KvType.F16)

    def spec_of(self, decoder: Decoder, adapts: bool = False) -> RunnerSpec:
        context, kv_type = self.context or decoder.context, self.kv_type_of(decoder)
        heads = {index: decoder.layers[index].attention.heads for index in self.layers_of(decoder)}

        # Sized for the whole model, so that runners of different layers agree on page numbers.
        per_token = sum(position_bytes(layer, kv_type) for layer in decoder.layers)
        n_tokens = self.cache_tokens or _default_cache_tokens(context, per_token * self.n_passes)
        n_pages = -(-n_tokens // PAGE_SIZE) * self.n_passes
        groups = []
        for window in dict.fromkeys(layer.attention.heads.window for layer in decoder.layers):
            layers = tuple(index for index, of in heads.items() if of.window == window)
            page_bytes = PAGE_SIZE * sum(position_bytes(decoder.layers[index], kv_type) for index in layers)
            groups.append(CacheGroup(layers, window, n_pages, page_bytes))
        return RunnerSpec(
            vocab_size=decoder.vocab_size,
            width=decoder.width,
            context=context,
            max_tokens=self.max_tokens,
            max_outputs=min(self.max_outputs, self.max_tokens),
            cache_groups=tuple(groups),
            short_context=decoder.short_context,
            adapts=adapts,
        )


def weight_bytes(decoder: Decoder, layers: range) -> int:
    """Of a range of layers, with the embedding if it has the first and the head if it has the last."""
    parts: list[object] = [*decoder.layers[layers.start : layers.stop], *[decoder.embedding] * (layers.start == 0)]
    parts += [decoder.head, decoder.final_norm] if layers.stop == len(decoder.layers) else []
    return sum(tensor.n_bytes for tensor in set(find(tuple(parts), Tensor)))


def position_bytes(layer: Layer, kv_type: KvType) -> int:
    """What one position adds to one layer's pages."""
    heads = layer.attention.heads
    return heads.n_kv_heads * kv_type.head_bytes(heads.size) + 4 * layer.n_running_sums


def _default_cache_tokens(context: int, bytes_per_token: int) -> int:
    """Room for one full context and for busy batches. Pages cost memory only once they are used."""
    memory = total_memory()
    roomy = min(_ROOMY_CACHE_TOKENS, min(_ROOMY_CACHE_BYTES, memory // 8) // bytes_per_token)
    return max(roomy, min(context + PAGE_SIZE, memory // 2 // bytes_per_token), PAGE_SIZE)
