"""Run a model that is one graph, as Optimum, onnxruntime-genai and pronk export it. Its cache stays in the runtime."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort

from pronk.backends.onnx.facts import Facts
from pronk.backends.onnx.layout import GENAI_CONFIG, PAST, PRESENT, Layout, section
from pronk.backends.onnx.outline import Outline, attribute_of, dtype_of, read_outline, shape_of
from pronk.backends.onnx.runner import Cache, Floats, GraphRunner, Work
from pronk.backends.onnx.session import Runtime, blaming
from pronk.errors import ModelFileError, UnsupportedError
from pronk.model.runner import RunnerSpec

_ROLES = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")
_STEP_TOKENS, _STEP_OUTPUTS = 256, 64
_FIRST_CAPACITY = 256  # positions in a shared buffer, which then doubles


class Interface:
    """The names and shapes of a whole model's inputs and outputs."""

    def __init__(self, layout: Layout, facts: Facts) -> None:
        self.outlines = [read_outline(path) for path in layout.graphs]
        graph = self.outlines[-1]
        ins, outs = (section(layout.home / GENAI_CONFIG, "model", "decoder", side) for side in ("inputs", "outputs"))
        self.roles = {ins.positive(role, str, role): role for role in _ROLES}
        self.logits = outs.positive("logits", str, "logits")
        patterns = {
            ins.positive(f"past_{kind}_names", str, PAST.format(kind)): outs.positive(
                f"present_{kind}_names", str, PRESENT.format(kind)
            )
            for kind in ("key", "value")
        }
        if joined := ins.get("past_names", str):  # keys and values in one tensor
            patterns = {joined: outs.positive("present_names", str)}
        inputs, first = graph.inputs, next(iter(patterns))
        self.n_layers = 1
        while "%d" in first and first.replace("%d", str(self.n_layers)) in inputs:
            self.n_layers += 1
        self.presents = {
            past.replace("%d", str(layer)): present.replace("%d", str(layer))
            for layer in range(self.n_layers)
            for past, present in patterns.items()
        }
        for outline in self.outlines:
            given = [name for name, role in self.roles.items() if name in outline.inputs or role == "input_ids"]
            pasts = list(self.presents) if outline is graph else []
            outline.expect(given + pasts, [self.logits, *self.presents.values()])

        self.empty_pasts = {name: _empty_past(graph, inputs[name], facts) for name in self.presents}
        self.empty_past = next(iter(self.empty_pasts.values()))
        logits_shape = shape_of(graph.outputs[self.logits])
        self.vocab_size = (logits_shape[-1] if logits_shape else 0) or facts.vocab_size or 0
        if not self.vocab_size:
            raise ModelFileError(f"{graph.path}: neither it nor a config beside it gives vocab_size")
        self.gives_last_row = shape_of(self.outlines[0].outputs[self.logits])[1:2] == [1]
        # Older Optimum traced the branch with a past on a single token, which left it without a causal mask.
        self.extends_by_one = len(self.outlines) > 1 or "use_cache_branch" in inputs
        nodes = graph.model.graph.node
        # A buffer that is shorter than the window is refused by a graph that may evict from it.
        evicting = [node for node in nodes if attribute_of(node, "sliding_window_cache")]
        self.least_capacity = max((attribute_of(node, "local_window_size") for node in evicting), default=0)
        self.short_context = facts.short_context or _longrope_threshold(graph)


def _empty_past(graph: Outline, value: Any, facts: Facts) -> Any:
    *outer, n_heads, n_positions, head_size = ([0] * 4 + shape_of(value))[-max(4, len(shape_of(value))) :]
    if not n_heads or n_positions or not (head_size or facts.head_size):
        expected = "[batch, heads, past, head size], with a fixed number of heads and a free past"
        raise ModelFileError(f"{graph.path}: expected input {value.name!r} to be {expected}")
    return np.zeros([*(size or 1 for size in outer), n_heads, 0, head_size or facts.head_size], dtype_of(value))


def _longrope_threshold(graph: Outline) -> int | None:
    """onnxruntime-genai states it only in the name of the constant that the length is compared with."""
    for node in graph.model.graph.node:
        if node.name.endswith("_caches_subgraph/Greater") and (n := node.input[-1].split("/")[-1]).isdecimal():
            return int(n)
    return None


class WholeRunner(GraphRunner):
    def __init__(
        self, layout: Layout, facts: Facts, runtime: Runtime, context: int, meanwhile: Callable[[], object]
    ) -> None:
        """`meanwhile` is called while ONNX Runtime opens the graphs, which leaves Python free."""
        self._interface = interface = Interface(layout, facts)
        self._paths, self._device, self._shares_buffer = layout.graphs, runtime.device, facts.shares_buffer
        with ThreadPoolExecutor(1) as pool:
            sessions = pool.map(lambda path: runtime.open(path, runtime.options()), layout.graphs)
            meanwhile()
            self._sessions = list(sessions)
        self._small_inputs = [
            [(name, interface.roles[name], dtype_of(value)) for name, value in inputs if name in interface.roles]
            for inputs in (outline.inputs.items() for outline in interface.outlines)
        ]
        short_context = interface.short_context if context > (interface.short_context or 0) else None
        max_tokens = max(2048 if interface.extends_by_one else _STEP_TOKENS, (short_context or 0) + 1)
        sizes = interface.vocab_size, facts.width or 0, context, max_tokens, _STEP_OUTPUTS
        super().__init__(RunnerSpec(*sizes, cache_groups=(), short_context=short_context), layout.graphs[-1])

    def _run(self, works: list[Work], want_hidden: bool) -> list[Floats]:
        if want_hidden:
            raise UnsupportedError(f"{self._paths[0]} gives only logits; embeddings need a split folder or the weights")
        return [self._step(piece) for work in works for piece in self._pieces(work)]

    def _pieces(self, work: Work) -> list[Work]:
        """Single tokens, where the graph would get more of them wrong or keep back their logits."""
        count = together = len(work.tokens)
        if self._interface.extends_by_one and work.start:
            together = 1
        elif self._interface.gives_last_row and work.wanted.start < work.wanted.stop:
            together = work.wanted.start + 1
        if together == count:
            return [work]
        wanted = range(count)[work.wanted]
        pieces = [
            replace(work, tokens=work.tokens[:together], wanted=slice(together - (together > wanted.start), None))
        ]
        for index in range(together, wanted.stop):
            pieces.append(Work(work.cache, work.start + index, [work.tokens[index]], slice(0, int(index in wanted))))
        return pieces

    def _step(self, work: Work) -> Floats:
        interface, cache, which = self._interface, work.cache, -1 if work.start else 0
        session = self._sessions[which]
        values = {
            "input_ids": [work.tokens],
            "attention_mask": np.ones((1, work.end), np.int64),
            "position_ids": np.arange(work.start, work.end)[None],
            "use_cache_branch": [work.start > 0],
        }
        feeds = {name: np.asarray(values[role], dtype) for name, role, dtype in self._small_inputs[which]}
        with blaming(self._paths[which]):
            binding = self._bind_shared(session, work) if self._shares_buffer else self._bind_growing(session, work)
            for name, value in feeds.items():
                binding.bind_cpu_input(name, value)
            binding.bind_output(interface.logits)
            session.run_with_iobinding(binding)
            outputs = binding.get_outputs_as_ortvaluevector()
            logits = outputs[len(interface.presents)].numpy()
            if not self._shares_buffer:
                cache.tensors = dict(zip(interface.presents, binding.get_outputs(), strict=False))
                binding.clear_binding_inputs()  # the presents keep their binding alive
            rows = logits.reshape(-1, logits.shape[-1])
        first, stop, _ = work.wanted.indices(len(work.tokens))
        missing = len(work.tokens) - len(rows)
        return np.asarray(rows[max(0, first - missing) : stop - missing], np.float32)

    def _bind_growing(self, session: Any, work: Work) -> Any:
        """Each step's presents are the next one's pasts. Only a rewind copies them."""
        binding, takes_past = session.io_binding(), session is self._sessions[-1]
        rewinds = not work.start or _capacity(work.cache) != work.start
        for past, present in self._interface.presents.items():
            if takes_past:
                tensor = self._resized(work, past, work.start) if rewinds else work.cache.tensors[past]
                binding.bind_ortvalue_input(past, tensor)
            binding.bind_output(present, self._device)
        return binding

    def _bind_shared(self, session: Any, work: Work) -> Any:
        """One buffer is both past and present, bound once. The mask's length tells the graph where to write."""
        cache = work.cache
        if cache.binding is None or _capacity(cache) < work.end:
            capacity = max(self._interface.least_capacity, min(self.spec.context, max(_FIRST_CAPACITY, 2 * work.end)))
            cache.binding, binding = None, session.io_binding()
            cache.tensors = {past: self._resized(work, past, capacity) for past in self._interface.presents}
            for past, present in self._interface.presents.items():
                binding.bind_ortvalue_input(past, cache.tensors[past])
                binding.bind_ortvalue_output(present, cache.tensors[past])
            cache.binding = binding
        return cache.binding

    def _resized(self, work: Work, past: str, n_positions: int) -> Any:
        empty = self._interface.empty_pasts[past]
        array = np.zeros((*empty.shape[:-2], n_positions, empty.shape[-1]), empty.dtype)
        if work.start:
            array[..., : work.start, :] = work.cache.tensors[past].numpy()[..., : work.start, :]
        return ort.OrtValue.ortvalue_from_numpy(array, self._device)


def _capacity(cache: Cache) -> int:
    return int(next(iter(cache.tensors.values())).shape()[-2])
