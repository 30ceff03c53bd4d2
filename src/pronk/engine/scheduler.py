"""Which tokens of which sequences make the next batch. It touches no tensor."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from pronk.engine.kv_cache import KVCache
from pronk.engine.sequence import TokenSequence
from pronk.model.runner import PAGE_SIZE, Chunk, RunnerSpec

S = TypeVar("S", bound=TokenSequence)

_PROMPT_TOKENS_BESIDE_STREAMS = 64  # enough to keep the processor busy, and few enough that no stream stalls for long
_LOOK_AHEAD = 256  # waiting sequences that one step considers


class Scheduler(Generic[S]):
    """First come, first served. When pages run out the newest sequence gives up its own, and starts again later."""

    def __init__(self, spec: RunnerSpec, cache: KVCache) -> None:
        self._spec, self._cache = spec, cache
        self._max_running = min(spec.max_tokens, spec.max_outputs) * spec.depth
        self._prompt_budget = max(_PROMPT_TOKENS_BESIDE_STREAMS, spec.max_tokens // 8)
        self._turn, self._shortest_leads = 0, True
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.running: list[S] = []  # oldest first
        self.n_preemptions = 0

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self._cache.detach(sequence)

    def remove_all(self) -> None:
        self.waiting.clear()
        self.running.clear()
        self._cache.detach_all()

    def plan(self) -> tuple[list[S], list[Chunk]]:
        """The next batch, which is then in flight until `land`. It is empty if nothing can run now."""
        if self.waiting:
            self._admit()
        for sequence in self.running:
            if sequence.lane is not None:
                return self._plan_next_lane()
        return self._plan_lane(None)

    def extend(self, sequence: S, chunk: Chunk, draft: list[int]) -> int:
        """Add guessed tokens to a chunk that ends its sequence, as far as free pages allow. Returns how many."""
        start = len(sequence.tokens)
        end = start + len(draft)
        if self._spec.short_context is not None and not sequence.long:
            end = min(end, self._spec.short_context)
        count = self._cache.reserve(sequence, end) - start
        chunk.tokens = [*chunk.tokens, *draft[:count]]
        chunk.n_outputs += count
        return count

    def land(self, sequence: S) -> None:
        """Its batch is done, and `n_computed` and `tokens` are up to date."""
        sequence.in_flight = False
        self._cache.settle(sequence)
        if self._spec.short_context is not None and self._is_long(sequence) != sequence.long:
            self._requeue(sequence)  # keys made with the short factors are of no use now

    def _is_long(self, sequence: S) -> bool:
        return self._spec.short_context is not None and len(sequence.tokens) > self._spec.short_context

    def _admit(self) -> None:
        cache, running = self._cache, self.running
        # Long prompts queue behind each other, but hold up no short one.
        step_tokens, lefts = self._spec.max_tokens, [sequence.n_left for sequence in running]
        backlog, short_backlog = sum(lefts), sum(left for left in lefts if left <= step_tokens)
        enough = step_tokens * self._spec.depth
        for sequence, _ in list(zip(self.waiting, range(_LOOK_AHEAD), strict=False)):
            if len(running) >= self._max_running or short_backlog >= enough:
                return
            if self._is_long(sequence) != sequence.long:
                sequence.long, sequence.keys, sequence.n_cached = not sequence.long, [], 0
            # While it waits, each step looks only past the pages already found. They are checked before it starts.
            sequence.n_cached = n_cached = cache.cached_pages(sequence, sequence.n_cached)
            is_short = len(sequence.tokens) - n_cached * PAGE_SIZE <= step_tokens
            if (backlog >= enough and not is_short) or self._is_being_computed(sequence, n_cached):
                continue
            sequence.n_cached = n_cached = cache.cached_pages(sequence)
            if not cache.has_room(sequence, n_cached, spare=len(running)):
                return
            del self.waiting[sequence]
            running.append(sequence)
            cache.attach(sequence, n_cached)
            cache.reserve(sequence, min(len(sequence.tokens), sequence.n_computed + self._spec.max_tokens))
            backlog += sequence.n_left
            short_backlog += sequence.n_left * is_short

    def _is_being_computed(self, sequence: S, page: int) -> bool:
        """Whether a running sequence is about to publish the page that this one lacks."""
        end = (page + 1) * PAGE_SIZE
        return bool(self._cache.pools) and end <= sequence.first_output and any(
            other.n_computed < end <= len(other.tokens) and self._cache.key(other, page) == sequence.keys[page]
            for other in self.running
        )  # fmt: skip

    def _plan_next_lane(self) -> tuple[list[S], list[Chunk]]:
        lanes = list(dict.fromkeys(sequence.lane for sequence in self.running))
        for _ in lanes:
            self._turn += 1
            sequences, chunks = self._plan_lane(lanes[self._turn % len(lanes)])
            if chunks:
                break
        return sequences, chunks

    def _plan_lane(self, lane: Hashable) -> tuple[list[S], list[Chunk]]:
        spec, running = self._spec, self.running
        n_tokens, n_outputs, n_prompt_tokens = spec.max_tokens, spec.max_outputs, spec.max_tokens
        order = running[:]
        if len(order) > 1:
            # Sequences that need a single token go first, so that no prompt can crowd them out. Among prompts,
            # the oldest and the shortest lead by turns.
            self._shortest_leads = not self._shortest_leads
            order.sort(key=lambda sequence: sequence.n_left if self._shortest_leads else sequence.n_left > 1)
        share = -(-len(running) // spec.depth)  # a pipeline overlaps best with even batches
        sequences: list[S] = []
        chunks: list[Chunk] = []
        for sequence in order:
            if sequence.in_flight or sequence.lane != lane or sequence in self.waiting:
                continue
            start, first_output = sequence.n_computed, max(sequence.first_output, sequence.n_computed)
            end = min(len(sequence.tokens), start + min(n_tokens, n_prompt_tokens), first_output + n_outputs)
            if end > sequence.room:
                end = self._make_room(sequence, end)
            if end <= start:
                continue
            wanted = max(0, end - first_output)
            tokens = sequence.tokens[start:end]
            chunks.append(Chunk(sequence.id, tokens, start, sequence.pages, wanted, sequence.long, sequence.adapter))
            sequences.append(sequence)
            sequence.in_flight = True
            if len(chunks) == share:
                break
            n_tokens -= end - start
            n_outputs -= wanted
            if end - start > 1:
                n_prompt_tokens -= end - start
            if sequence.generating:
                n_prompt_tokens = min(n_prompt_tokens, self._prompt_budget)
        return sequences, chunks

    def _make_room(self, sequence: S, end: int) -> int:
        """Preempt newer sequences until this one can advance. Returns how far it can, which may be nowhere."""
        while (reached := self._cache.reserve(sequence, end)) <= sequence.n_computed < end:
            newest = self.running[-1]
            if newest is sequence or newest.in_flight:
                break
            self._requeue(newest)
            self.n_preemptions += 1
        return reached

    def _requeue(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
