"""Prompts and generation through `generate`, beside llama.cpp on the same file, and the machine's limits."""

from functools import cached_property

from benchmarks.models import model_file
from benchmarks.race import Race, each_attention, timed
from benchmarks.rig import RAW, SAMPLING
from pronk.backends.common.settings import Settings
from pronk.jit import current_isa
from pronk.model.checkpoint import open_checkpoint
from pronk.model.parts import Linear, find
from pronk.model.runner import PAGE_SIZE
from pronk.quant.formats import BF16, FloatFormat


class Contest:
    """`depth` tokens are cached before each prompt. `lora` is a GGUF adapter for both."""

    def __init__(self, rig, name, *, prompt, new, depth=0, sequences=1, flash=(True, False), lora=None, **options):
        self._rig, self._path, self._flash, self._lora = rig, model_file(name), flash, lora
        self._n_prompt, self._n_new, self._depth, self._n_sequences = prompt, new, depth, sequences
        self._decoder = open_checkpoint(self._path).decoder
        self._model = rig.load(self._path, adapters=lora and {"lora": lora}, **options)
        self._options = RAW | {"adapter": lora and "lora"}
        self._history, self._held = rig.tokens(depth, self._decoder.vocab_size), {}
        self.bandwidths = []  # as each limit was measured

    def prompts(self):
        def theirs(flash):
            return self._peer_with(flash).generate(self._fresh(), 0, start=self._depth, **SAMPLING)[0]

        def limit():
            return self._least_seconds(self._n_prompt * self._n_sequences, 0, self._depth)

        work = f"{self._n_prompt} tokens"
        return self._race(work, lambda: self._seconds(self._fresh(), 0)[0], theirs, limit, self._n_prompt)

    def generation(self):
        """From prompts that both have cached."""
        prompts, n_new, n_sequences = self._fresh(), self._n_new, self._n_sequences

        def theirs(flash):
            peer = self._peer_with(flash, prompts)
            return peer.generate(prompts, n_new, start=len(prompts[0]) - 1, **SAMPLING)[1]

        def limit():
            return n_new * self._least_seconds(n_sequences, n_sequences, len(prompts[0]) + n_new // 2)

        return self._race(f"{n_new} new tokens", lambda: self._seconds(prompts, n_new)[1], theirs, limit, n_new)

    def _race(self, work, ours, theirs, limit, n_tokens):
        work += f" in each of {self._n_sequences} sequences" if self._n_sequences > 1 else ""
        work += f" after {self._depth:,}" if self._depth else ""
        settings = each_attention(theirs, self._flash)
        return Race(work, ours, "llama.cpp", settings, "the machine", limit, n_tokens * self._n_sequences)

    def _fresh(self):
        vocab_size = self._decoder.vocab_size
        return [self._history + self._rig.tokens(self._n_prompt, vocab_size) for _ in range(self._n_sequences)]

    def _seconds(self, prompts, n_new):
        """As `BatchedPeer.generate`. Several prompts are read first, so that generation is timed with all at once."""
        if len(prompts) == 1:
            timings = self._model.generate(prompts[0], max_tokens=n_new + 1, **self._options).timings
            return timings.queue_seconds + timings.prompt_seconds, timings.generate_seconds
        options = self._options | {"progress": False}
        return [timed(self._model.generate_many, prompts, max_tokens=n, **options) if n else 0 for n in (1, n_new)]

    @cached_property
    def _peer(self):
        context = self._depth + self._n_prompt + self._n_new + 1
        options = {"sequences": self._n_sequences, "flash_attention": self._flash[0], "lora": self._lora}
        return self._rig.peer(self._path, context=context, **options)

    def _peer_with(self, flash, prompts=()):
        """With the history, and then any `prompts`, in the cache of that setting."""
        self._peer.use(flash)
        if flash not in self._held:
            for sequence in range(self._n_sequences):
                self._peer.feed(self._history or [1], 0, sequence)  # a first step also touches the weights
        if prompts != self._held.get(flash):
            for sequence, prompt in enumerate(prompts):
                self._peer.feed(prompt[self._depth :], self._depth, sequence)
        self._held[flash] = prompts
        return self._peer

    def _least_seconds(self, n_tokens, n_outputs, position):
        """For one step: its reading or its arithmetic, whichever takes longer. Only cached tokens' attention counts."""
        decoder, limits = self._decoder, self._rig.limits
        n_bytes, n_products = decoder.head.weight.n_bytes, n_outputs * decoder.vocab_size * decoder.width
        for linear in find(decoder.layers, Linear):
            block, weight = decoder.layers[linear.layer].feed_forward, linear.weight
            chance = 1 if linear.expert is None else block.top_k / len(block.experts)
            n_bytes += (1 - (1 - chance) ** n_tokens) * weight.n_bytes
            n_products += chance * n_tokens * weight.n_rows * weight.n_columns
        for group in Settings().spec_of(decoder).cache_groups:
            n_bytes += self._n_sequences * group.page_bytes / PAGE_SIZE * min(position, group.window or position)
        all_heads = [layer.attention.heads for layer in decoder.layers]
        n_scored = sum(heads.n_heads * heads.size * min(position, heads.window or position) for heads in all_heads)
        form = decoder.layers[0].attention.out.weight.format
        halves = "int16" if current_isa().multiplies_halves else "float"
        kind = halves if form is BF16 else "float" if isinstance(form, FloatFormat) else "int8"
        self.bandwidths.append(limits.bandwidth())
        arithmetic = 2 * n_products / limits.peak(kind) + 4 * n_tokens * n_scored / limits.peak(halves)
        return max(n_bytes / self.bandwidths[-1], arithmetic)
