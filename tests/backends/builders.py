"""Small random decoders built by hand, and a way to feed a runner without the engine."""

from array import array
from dataclasses import dataclass, replace

import numpy as np

from pronk.model.parts import Activation, Attention, Decoder, FeedForward, Heads, Layer, Linear, Mixture, Norm, Rope
from pronk.model.runner import PAGE_SIZE, Batch, Chunk
from pronk.quant.decode import decode
from pronk.quant.formats import BF16, F16, F32, FORMATS, BlockFormat, FloatFormat
from pronk.quant.tensor import Tensor

KERNEL_FORMATS = [form for form in FORMATS.values() if isinstance(form, FloatFormat | BlockFormat)]


def random_tensor(rng, form, n_rows, n_columns, size=1.0):
    """Values of about `size`. A block format gets random bytes, so every code and scale occurs."""
    if isinstance(form, FloatFormat):
        values = rng.standard_normal((n_rows, n_columns), np.float32) * np.float32(size)
        stored = {F32: values, F16: values.astype(np.float16), BF16: (values.view(np.uint32) >> 16).astype(np.uint16)}
        rows = stored[form].view(np.uint8)
    else:
        blocks = rng.integers(0, 256, (n_rows * n_columns // form.block, form.block_bytes), np.uint8)
        _set_factors(rng, form, blocks, 1.0)
        _set_factors(rng, form, blocks, size / np.sqrt(np.mean(decode(blocks, form) ** 2)))
        rows = blocks.reshape(n_rows, -1)
    return Tensor("random", form, (n_rows, n_columns), lambda start, stop: rows[start:stop])


def _set_factors(rng, form, blocks, size):
    d = size * rng.uniform(0.5, 1.5, len(blocks))
    if form.d_is_exponent:
        blocks[:, form.d_at] = 128 + np.round(np.log2(d))
        return
    centre = (1 << form.bits) / (-2 if form.adds_minimum else 2)  # keeps the weights' mean near zero
    for at, factor in ((form.d_at, d), (form.dmin_at, d * centre)):
        if at is not None:
            blocks[:, at : at + 2] = factor.astype(np.float16)[:, None].view(np.uint8)


@dataclass(frozen=True)
class Design:
    formats: tuple = (F32,)  # taken in turn by successive matrices
    width: int = 64
    inner: int = 96
    vocab: int = 70
    n_layers: int = 2
    n_heads: int = 4
    n_kv_heads: int = 2
    head_size: int = 16
    rotated: int | None = None
    windows: tuple = (None,)  # taken in turn by successive layers
    activation: Activation = Activation.SILU
    gated: bool = True
    biases: bool = False  # and LayerNorm
    head_norms: bool = False
    gemma: bool = False  # norms after each block, soft caps, a scaled embedding
    tied: bool = False
    n_experts: int = 0
    top_k: int = 2
    renormalise: bool = True
    short_context: int | None = None
    context: int = 1024

    def build(self, seed=0):
        return _Builder(self, np.random.default_rng(seed)).decoder()


class _Builder:
    def __init__(self, design, rng):
        self.d, self.rng, self.n_matrices = design, rng, 0

    def vector(self, width, mean):
        return Tensor.from_floats("vector", self.rng.normal(mean, 0.2, width))

    def norm(self, width):
        return Norm(self.vector(width, 1), 1e-5, self.d.biases, self.vector(width, 0) if self.d.biases else None)

    def linear(self, role, layer, n_rows, n_columns, form=None, expert=None):
        self.n_matrices += 1
        form = form or self.d.formats[self.n_matrices % len(self.d.formats)]
        weight = random_tensor(self.rng, form, n_rows, n_columns, 1 if role == "token_embd" else n_columns**-0.5)
        bias = self.vector(n_rows, 0) if self.d.biases and layer is not None else None
        return Linear(role, layer, f"model.layers.{layer}.{role}", weight, bias, expert)

    def feed_forward(self, n, expert=None):
        d, form = self.d, None if expert is None else self.d.formats[0]
        gate, up = (self.linear(role, n, d.inner, d.width, form, expert) for role in ("ffn_gate", "ffn_up"))
        down = self.linear("ffn_down", n, d.width, d.inner, form, expert)
        return FeedForward(d.activation, gate if d.gated else None, up, down)

    def layer(self, n):
        d = self.d
        frequencies = 100.0 ** -np.linspace(0, 1, (d.rotated or d.head_size) // 2, endpoint=False)
        rope = Rope(tuple(frequencies), 1.1, tuple(frequencies / 3) if d.short_context else None)
        window, cap = d.windows[n % len(d.windows)], 2.0 if d.gemma else None
        q_width, kv_width = d.n_heads * d.head_size, d.n_kv_heads * d.head_size
        attention = Attention(
            Heads(d.n_heads, d.n_kv_heads, d.head_size, 1.5 * d.head_size**-0.5, window, cap),
            self.linear("attn_q", n, q_width, d.width),
            self.linear("attn_k", n, kv_width, d.width),
            self.linear("attn_v", n, kv_width, d.width),
            self.linear("attn_output", n, d.width, q_width),
            None if d.head_norms and n == 1 else rope,
            *(self.norm(d.head_size) for _ in range(2 * d.head_norms)),
        )
        block = self.feed_forward(n)
        if d.n_experts:
            experts = tuple(self.feed_forward(n, expert) for expert in range(d.n_experts))
            block = Mixture(self.linear("ffn_gate_inp", n, d.n_experts, d.width, F32), experts, d.top_k, d.renormalise)
        after = [self.norm(d.width) for _ in range(2 * d.gemma)]
        return Layer(self.norm(d.width), attention, self.norm(d.width), block, *after)

    def decoder(self):
        d = self.d
        embedding, head = (self.linear(role, None, d.vocab, d.width) for role in ("token_embd", "output"))
        return Decoder(
            embedding,
            tuple(map(self.layer, range(d.n_layers))),
            self.norm(d.width),
            replace(head, weight=embedding.weight) if d.tied else head,
            d.context,
            embedding_scale=1.7 if d.gemma else 1.0,
            logit_softcap=3.0 if d.gemma else None,
            short_context=d.short_context,
        )


def random_tokens(decoder, count, seed=0):
    return np.random.default_rng(seed).integers(0, decoder.vocab_size, count).tolist()


def feed(runners, sequences, chunk_sizes, *, want_hidden=False, last_only=False):
    """Run the sequences side by side, in chunks of these sizes in turn, on scattered pages; return their rows.

    `runners` is one runner, or a list that each batch passes through.
    """
    runners = runners if isinstance(runners, list) else [runners]
    spec, rng = runners[0].spec, np.random.default_rng(1)
    needs = np.cumsum([-(-len(tokens) // PAGE_SIZE) for tokens in sequences])
    tables = [np.split(rng.permutation(needs[-1]), needs[:-1]) for _ in spec.cache_groups]
    results, start, turn = [[] for _ in sequences], 0, 0
    while start < max(map(len, sequences)):
        size = chunk_sizes[turn % len(chunk_sizes)]
        chunks = [
            Chunk(
                n,
                part,
                start,
                [array("i", table[n]) for table in tables],
                int(start + size >= len(tokens)) if last_only else len(part),
                long=len(tokens) > (spec.short_context or np.inf),
            )
            for n, tokens in enumerate(sequences)
            if (part := tokens[start : start + size])
        ]
        rows = None
        for runner in runners:
            rows = runner.submit(Batch(chunks, want_hidden, rows)).result().copy()
        for chunk, part in zip(chunks, np.split(rows, np.cumsum([c.n_outputs for c in chunks])[:-1]), strict=True):
            results[chunk.sequence].append(part)
        start, turn = start + size, turn + 1
    return [np.concatenate(parts) for parts in results]
