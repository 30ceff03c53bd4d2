"""Graphs from each exporter, made once in a process, and a way to step through them."""

import contextlib
import io
import shutil
import sys
import tempfile
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from pronk.api.onnx import export_onnx, make_onnx_runner
from pronk.backends.onnx.facts import read_facts
from pronk.backends.onnx.layout import LAYER_INPUTS, LAYER_OUTPUTS, find_layout
from pronk.model.checkpoint import open_checkpoint
from pronk.model.runner import Batch, Chunk
from tests.shared import require
from tests.tiny import tiny_model

TOKENS = np.random.default_rng(0).integers(3, 320, 60).tolist()
POOLED = 192_000_000  # too little for ordinary sessions of a tiny model
_home = tempfile.TemporaryDirectory(prefix="pronk-onnx-")


def new_path():
    return Path(tempfile.mkdtemp(dir=_home.name)) / "model"


def open_runner(source, **options):
    layout = find_layout(source)
    return make_onnx_runner(layout, read_facts(layout), {"threads": 1, **options})


def feed(runner, tokens, start, sequence=0, n_outputs=None, long=False):
    chunk = Chunk(sequence, tokens, start, [], len(tokens) if n_outputs is None else n_outputs, long)
    return runner.submit(Batch([chunk])).result().copy()


def stepwise_logits(runner, tokens):
    """A prompt, single cached steps, a draft that is rejected, and then chunks after the rewind."""
    long = len(tokens) > (runner.spec.short_context or len(tokens))
    rows = [feed(runner, tokens[:10], 0, long=long)]
    rows += [feed(runner, tokens[n : n + 1], n, long=long) for n in range(10, 14)]
    rows += [feed(runner, [tokens[14], 7, 8, 9], 14, long=long)[:1]]
    rows += [feed(runner, tokens[n : n + 15], n, long=long) for n in range(15, len(tokens), 15)]
    runner.release(0)
    return np.concatenate(rows)


@cache
def exported(source, split=False, weights="f32"):
    checkpoint, out = open_checkpoint(source), new_path()
    export_onnx(checkpoint, checkpoint.decoder, out, split=split, weights=weights)
    return out


def optimum_fixture(name):
    path = Path(__file__).parents[3] / ".venv-optimum" / "fixtures" / name
    require(path.exists(), "needs Optimum's exports: run .ci/onnx-fixtures")
    return path


@cache
def genai_folder(source, precision):
    # The builder is a script that imports its siblings by bare name. A process of its own would import torch again.
    scripts = str(Path(find_spec("onnxruntime_genai").origin).parent / "models")
    sys.path.insert(0, scripts)
    try:
        import builder

        out = new_path()
        arguments = None, str(source), str(out), precision, "cpu", str(new_path())
        with contextlib.redirect_stdout(io.StringIO()):
            builder.create_model(*arguments, **builder.parse_extra_options(*arguments, ["hf_token=false"]))
    finally:
        sys.path.remove(scripts)
    return out


@cache
def torch_split_folder(half=False):
    """transformers' own modules behind llama.onnx's interface, with a tokenizer and no config."""
    import copy

    import torch

    tiny, out = tiny_model("llama"), new_path()
    dtype = torch.float16 if half else torch.float32
    model = copy.deepcopy(tiny.model)
    rotary = copy.deepcopy(model.model.rotary_emb)
    model.to(dtype)

    class Layer(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer, self.rotary = layer, rotary

        def update(self, keys, values, *_, **__):
            self.cached = [torch.cat(pair, dim=2) for pair in zip(self.cached, (keys, values), strict=True)]
            return self.cached

        def forward(self, hidden, mask, positions, *pasts):
            self.cached = pasts
            turns = self.rotary(hidden, positions)
            return self.layer(
                hidden, attention_mask=mask, past_key_values=self, position_embeddings=turns
            ), *self.cached

    def save(name, module, example, inputs, outputs):
        free = {"attn_mask": {2: "N", 3: "T"}} | {n: {2: n} for n in inputs + outputs if n.startswith("past")}
        axes = {name: free.get(name, {1: "N"}) for name in inputs + outputs}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module, example, out / name, input_names=inputs, output_names=outputs, dynamic_axes=axes, dynamo=False
            )

    out.mkdir()
    hidden, past = torch.zeros(1, 3, 64, dtype=dtype), torch.zeros(1, 2, 5, 16, dtype=dtype)
    example = hidden, torch.zeros(1, 1, 3, 8, dtype=dtype), torch.tensor([[5, 6, 7]]), past, past.clone()
    save("embed.onnx", model.model.embed_tokens, (torch.tensor([[1, 2, 3]]),), ["input"], ["embed"])
    for index, layer in enumerate(model.model.layers):
        save(f"decoder-merge-{index}.onnx", Layer(layer), example, LAYER_INPUTS, LAYER_OUTPUTS)
    save("norm.onnx", model.model.norm, (hidden,), ["input"], ["output"])
    save("head.onnx", model.lm_head, (hidden,), ["input"], ["output"])
    shutil.copy(tiny.path / "tokenizer.json", out)
    return out
