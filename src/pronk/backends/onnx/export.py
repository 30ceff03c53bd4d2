"""Write the decoder as ONNX: one graph with Optimum's interface, or a graph for each part with llama.onnx's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from pronk.backends.onnx import layout
from pronk.backends.onnx.companions import write_companions
from pronk.backends.onnx.graph import GraphBuilder, element_type
from pronk.backends.onnx.ops import HIDDEN_SCORE, GraphOps, Value
from pronk.errors import OptionError
from pronk.formats.output import whole_or_nothing
from pronk.model import decoder as steps
from pronk.model.checkpoint import Checkpoint
from pronk.model.parts import Decoder
from pronk.quant.formats import WeightFormat


def write_onnx(
    checkpoint: Checkpoint,
    decoder: Decoder,
    out: Path,
    form: WeightFormat,
    split: bool,
    progress: Callable[[int, int], None] | None,
) -> None:
    """The folder `out` appears whole or not at all, and nothing that exists is replaced."""
    graphs = _split_graphs(decoder, form) if split else {layout.WHOLE: _whole_graph(decoder, form)}
    done, total = 0, sum(graph.n_bytes for graph in graphs.values())

    def advance(n_bytes: int) -> None:
        nonlocal done
        done += n_bytes
        if progress:
            progress(done, total)

    with whole_or_nothing(folder := out.resolve()) as unfinished:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise OptionError(f"{out} exists and is not an empty folder, so it is not replaced")
        unfinished.mkdir(parents=True)
        write_companions(checkpoint, unfinished)
        for name, graph in graphs.items():
            graph.write(unfinished / name, advance)
        if folder.exists():
            folder.rmdir()


def _extend_cache(
    ops: GraphOps, decoder: Decoder, batch: int | str, names: list[tuple[str, str]], layer: int, *news: str
) -> list[str]:
    """`names` are those of the past and the present, for keys and then values."""
    graph, heads, presents = ops.graph, decoder.layers[layer].attention.heads, []
    for (past, present), new in zip(names, news, strict=True):
        shape = [batch, heads.n_kv_heads, "past_sequence_length", heads.size]
        presents.append(
            graph.node("Concat", graph.input(past.replace("%d", str(layer)), ops.dtype, shape), new, axis=2)
        )
        shape[2] = "total_sequence_length"
        graph.output(presents[-1], present.replace("%d", str(layer)), ops.dtype, shape)
    return presents


def _whole_graph(decoder: Decoder, form: WeightFormat) -> GraphBuilder:
    graph = GraphBuilder()
    ops, node, rows = GraphOps(graph, form, decoder.short_context), graph.node, ["batch_size", "sequence_length"]
    ops.tokens = graph.input("input_ids", np.int64, rows)
    present = graph.input("attention_mask", np.int64, ["batch_size", "total_sequence_length"])
    ops.positions = graph.input("position_ids", np.int64, rows)
    causal = node("GreaterOrEqual", ops.distances(node("Shape", present, start=1)), 0)
    unpadded = node("Unsqueeze", node("Cast", present, to=element_type(np.bool_)), [1, 2])
    ops.mask = node("Where", node("And", causal, unpadded), 0.0, HIDDEN_SCORE)
    names = [(layout.PAST.format(kind), layout.PRESENT.format(kind)) for kind in ("key", "value")]
    ops.remember = partial(_extend_cache, ops, decoder, "batch_size", names)

    x = steps.embed(ops, decoder)
    for index in range(len(decoder.layers)):
        x = steps.run_layer(ops, decoder, index, x)
    logits = ops.cast(steps.logits(ops, decoder, steps.final_hidden(ops, decoder, x)))
    shape = node("Concat", node("Shape", ops.tokens), [decoder.vocab_size], axis=0)
    graph.output(node("Reshape", logits, shape), "logits", np.float32, [*rows, decoder.vocab_size], first=True)
    return graph


def _split_graphs(decoder: Decoder, form: WeightFormat) -> dict[str, GraphBuilder]:
    graphs: dict[str, GraphBuilder] = {}
    # Gemma's residual outgrows float16.
    between = np.float32 if decoder.layers[0].attention_out_norm else GraphOps(GraphBuilder(), form).dtype

    def begin(file: str) -> GraphOps:
        graphs[file] = GraphBuilder()
        return GraphOps(graphs[file], form, decoder.short_context)

    def take(ops: GraphOps, name: str) -> Value:
        return Value(ops.graph.node("Squeeze", ops.graph.input(name, between, [1, "N", decoder.width]), [0]), between)

    def give(ops: GraphOps, x: Value, name: str, width: int = decoder.width) -> None:
        ops.graph.output(
            ops.graph.node("Unsqueeze", ops.cast(x, between), [0]), name, between, [1, "N", width], first=True
        )

    ops = begin(layout.EMBED)
    ops.tokens = ops.graph.input("input", np.int64, [1, "N"])
    give(ops, steps.embed(ops, decoder), "embed")
    hidden_in, mask, positions, *pasts = layout.LAYER_INPUTS
    hidden_out, *presents = layout.LAYER_OUTPUTS
    for index in range(len(decoder.layers)):
        ops = begin(layout.LAYER.format(index))
        x = take(ops, hidden_in)
        ops.mask = ops.cast(Value(ops.graph.input(mask, ops.dtype, [1, 1, "N", "total_sequence_length"]), ops.dtype))
        ops.positions = ops.graph.input(positions, np.int64, [1, "N"])
        ops.remember = partial(_extend_cache, ops, decoder, 1, list(zip(pasts, presents, strict=True)))
        give(ops, steps.run_layer(ops, decoder, index, x), hidden_out)
    ops = begin(layout.NORM)
    give(ops, steps.final_hidden(ops, decoder, take(ops, "input")), "output")
    ops = begin(layout.HEAD)
    give(ops, steps.logits(ops, decoder, take(ops, "input")), "output", decoder.vocab_size)
    return graphs
