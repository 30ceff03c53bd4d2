"""Changed copies of the tiny models."""

import json
import shutil

import numpy as np

from pronk.backends.reference.forward import forward
from pronk.model.checkpoint import open_checkpoint
from pronk.model.export import write_gguf
from tests.tiny import ORIGINAL_CONTEXT, VOCAB_SIZE, WINDOW, tiny_model

TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, ORIGINAL_CONTEXT + WINDOW).tolist()


def copy_of(name, folder, without=(), **changes):
    """With config.json's keys removed or set."""
    path = shutil.copytree(tiny_model(name).path, folder / name)
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without} | changes))
    return path


def converted(source, path):
    checkpoint = open_checkpoint(source)
    write_gguf(checkpoint, checkpoint.decoder, path)
    return path


def logits_of(source, tokens=TOKENS):
    return forward(open_checkpoint(source).decoder, tokens).logits
