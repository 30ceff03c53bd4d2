"""Check that llama.cpp loads the GGUF that pronk writes for each family, and computes the same logits from it.

python -m benchmarks.agreement [MODEL...]

With no arguments it checks the tiny random models of the tests, with transformers as a third opinion.
"""

import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import llama_cpp
import numpy as np

from pronk.backends.reference.forward import forward
from pronk.model.checkpoint import open_checkpoint
from pronk.model.export import write_gguf
from pronk.model.parts import rewrite
from pronk.quant.decode import decode
from pronk.quant.formats import F32
from pronk.quant.tensor import Tensor
from tests.tiny import FAMILIES, tiny_model

N_TOKENS = 80  # past the tiny models' window and unscaled context
TEXT = "Once upon a time, 1234 naïve 🦙 went\n\n  home."
TOLERANCE = 0.02  # of the logits' standard deviation; llama.cpp looks GELU up in a float16 table

# llama.cpp infers Gemma's score scale from its depth: the head size, but width / heads for the 27B models.
VARIANTS = {
    "gemma2": [{"query_pre_attn_scalar": 32}, {"num_hidden_layers": 46}],
    "gemma3": [{"query_pre_attn_scalar": 32}, {"num_hidden_layers": 62}],
    "phi3": [{}, {"sliding_window": None}],
    "qwen2": [{}, {"use_sliding_window": False}],
}


def run_llama_cpp(path, tokens):
    float32 = llama_cpp.GGML_TYPE_F32
    model = llama_cpp.Llama(
        str(path),
        n_ctx=256,
        n_threads=1,
        n_threads_batch=1,
        logits_all=True,
        type_k=float32,
        type_v=float32,
        verbose=False,
    )
    model.eval(tokens)
    return model.scores[: len(tokens)].copy(), model.tokenize(TEXT.encode(), add_bos=False)


def widened(decoder):
    """In float32, since llama.cpp rounds activations to match narrower weights."""

    @cache  # keeps a tied head tied
    def widen(tensor):
        return replace(tensor, format=F32, read=lambda *rows: decode(tensor.read(*rows), tensor.format).view(np.uint8))

    return rewrite(decoder, Tensor, widen)


def check(label, source, folder, oracle=None):
    original = open_checkpoint(source)
    if oracle:  # llama.cpp expects the real vocabulary of any model whose name holds "phi3"
        original = replace(original, name="tiny")
    ignored = write_gguf(original, widened(original.decoder), folder / "model.gguf")
    written = open_checkpoint(folder / "model.gguf")
    tokens = np.random.default_rng(0).integers(3, written.decoder.vocab_size, N_TOKENS).tolist()
    theirs, their_ids = run_llama_cpp(folder / "model.gguf", tokens)
    ours = forward(written.decoder, tokens).logits
    compared = slice(original.config.window if ignored else None)
    errors = [
        np.abs(theirs - each)[compared].max() / ours.std() for each in (ours, *([oracle(tokens)] if oracle else []))
    ]
    same_ids = their_ids == original.load_tokenizer().encode(TEXT)
    note = f"  (it ignores {', '.join(ignored)})" if ignored else ""
    print(f"{label:44} {'  '.join(f'{error:.1e}' for error in errors)}  {'same' if same_ids else 'OTHER'} tokens{note}")
    return same_ids and max(errors) < TOLERANCE


def main(sources):
    print("Largest difference of llama.cpp's logits from pronk's and transformers', in standard deviations")
    with tempfile.TemporaryDirectory() as folder:
        results = [check(source, source, Path(folder)) for source in sources]
        for name in () if sources else FAMILIES:
            for changes in VARIANTS.get(name, [{}]):
                model = tiny_model(name, **changes)
                results.append(check(f"{name} {changes or ''}", model.path, Path(folder), model.logits))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
