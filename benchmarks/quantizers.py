"""Compare pronk's quantizer with llama.cpp's on SmolLM2-135M. Prints the tables of docs/quantization.md.

python -m benchmarks.quantizers tensors              error and time for each format, on one thread
python -m benchmarks.quantizers models [MIX...]      KL divergence of whole models; q4_0+i adds importance
python -m benchmarks.quantizers widening             the error that widening adds to formats without a kernel
"""

import ctypes
import sys
import tempfile
import time
from pathlib import Path

import llama_cpp
import numpy as np

import pronk
from benchmarks import peer
from pronk.backends.reference.importance import measure_importance
from pronk.model.checkpoint import open_checkpoint
from pronk.model.export import write_gguf
from pronk.model.mixes import MIXES, find_mix
from pronk.model.parts import Linear, find
from pronk.model.quantize import WIDENED, choose_formats, place, quantize
from pronk.quant.decode import decode
from pronk.quant.encode import convert
from pronk.quant.formats import BF16, BlockFormat
from pronk.quant.tensor import Tensor
from tests.shared import data, smollm2

LAYERS = (3, 9, 15, 21, 27)  # each is one round of timing
PASSAGE_TOKENS, N_PASSAGES = 96, 16  # KL varies far more between articles than within one
CALIBRATION_TOKENS = 512
USUAL_MIXES = "q8_0 q6_k q5_k_m q5_1 q5_0 q4_k_m q4_1 q4_0 iq4_nl iq4_xs q3_k_m q2_k q4_k_m+i q4_0+i"

ggml = ctypes.CDLL(str(next((Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base.*"))))


def pointer(array):
    return None if array is None else ctypes.c_void_p(array.ctypes.data)


def ggml_quantize(rows, floats, form, importance):
    """What llama.cpp does with a BF16 tensor: widen it into `floats`, then quantize those."""
    out = np.empty((len(rows), form.row_bytes(floats.shape[1])), np.uint8)
    ggml.ggml_bf16_to_fp32_row(pointer(rows), pointer(floats), ctypes.c_int64(floats.size))
    shape = map(ctypes.c_int64, (0, *floats.shape))
    ggml.ggml_quantize_chunk(form.gguf_id, pointer(floats), pointer(out), *shape, pointer(importance))
    return out


def in_memory(rows, form, shape):
    return Tensor("weight", form, shape, lambda start, stop: rows[start:stop])


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def passages(checkpoint, name, count, n_tokens):
    """Spread evenly over the text."""
    text, tokenizer = data(f"text/{name}").read_text(encoding="utf-8"), checkpoint.load_tokenizer()
    starts = (text.index(" ", n * len(text) // count) for n in range(count))
    return [tokenizer.encode(text[start : start + 10 * n_tokens])[:n_tokens] for start in starts]


def calibrate(checkpoint):
    """On other text than the models are judged by."""
    texts = passages(checkpoint, "tinyshakespeare-300k.txt", 1, CALIBRATION_TOKENS)
    sums = measure_importance(checkpoint.decoder, texts, lambda: None)
    return {where: values / len(texts[0]) for where, values in sums.items()}


def relative_error(values, truth, importance=None):
    weights = 1 if importance is None else importance
    return np.sqrt((weights * (values - truth) ** 2).sum() / (weights * truth**2).sum())


def compare_on_tensor(weight, form, importance):
    """llama.cpp's error and nanoseconds for each value, then pronk's."""
    rows, truth = weight.read(0, weight.n_rows).copy(), weight.to_floats()
    ours = convert(in_memory(rows, BF16, weight.shape), form, importance=importance, threads=1)
    ours.read(0, 1)  # compiles
    runs = timed(ggml_quantize, rows, truth.copy(), form, importance), timed(ours.read, 0, len(rows))
    return [(relative_error(decode(out, form), truth, importance), 1e9 * seconds / truth.size) for out, seconds in runs]


def tensors(checkpoint):
    measured = calibrate(checkpoint)
    downs = [checkpoint.decoder.layers[n].feed_forward.down for n in LAYERS]
    for importance in ({}, measured):
        print("\n| Type | llama.cpp's error | pronk's, relative | llama.cpp, ns | pronk, ns | Share of its time |")
        print("|---" * 6 + "|")
        for form in dict.fromkeys(mix.base for mix in MIXES.values() if isinstance(mix.base, BlockFormat)):
            results = np.array([compare_on_tensor(down.weight, form, importance.get(place(down))) for down in downs])
            (their_error, our_error), times = results[..., 0].mean(0), results[..., 1]
            their_ns, our_ns = np.median(times, 0)
            errors = f"{their_error:.2%} | {our_error / their_error:.3f}"
            print(f"| {form} | {errors} | {their_ns:.1f} | {our_ns:.1f} | {np.median(times[:, 1] / times[:, 0]):.2f} |")


def widening(checkpoint):
    weight = checkpoint.decoder.layers[LAYERS[2]].feed_forward.down.weight.slice_rows(0, 32)
    truth = weight.to_floats()
    print("| Stored | Bits | Runs as | Bits | Stored error | Widened, relative |\n" + "|---" * 6 + "|")
    for form, wider in WIDENED.items():
        rows = ggml_quantize(weight.read(0, 32), truth.copy(), form, np.ones(weight.n_columns, np.float32))
        stored = in_memory(rows, form, weight.shape)
        before, after = (relative_error(each.to_floats(), truth) for each in (stored, convert(stored, wider)))
        formats = " | ".join(f"{each} | {each.bits_per_value:.1f}" for each in (form, wider))
        print(f"| {formats} | {before:.1%} | {after / before:.3f} |")


def pronk_quantize(source, target, mix, importance):
    checkpoint = open_checkpoint(source)
    write_gguf(checkpoint, quantize(checkpoint.decoder, to=mix.name, importance=importance, threads=1), target)


def log_probabilities(path, chunks):
    model = pronk.load(path, threads=1, progress=False)
    logits = np.concatenate([model.logits(chunk) for chunk in chunks])
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def fallback_share(decoder, mix, importance):
    choices = choose_formats(decoder, to=mix.name, has_importance=bool(importance))
    weights = {linear.weight: choices[linear].is_fallback for linear in find(decoder, Linear)}
    return np.average(list(weights.values()), weights=[weight.n_rows * weight.n_columns for weight in weights])


def models(checkpoint, *names):
    names, chunks = names or USUAL_MIXES.split(), passages(checkpoint, "wiki.test.raw", N_PASSAGES, PASSAGE_TOKENS)
    measured = calibrate(checkpoint) if any("+" in name for name in names) else {}
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "source.gguf"), Path(folder, "target.gguf")
        write_gguf(checkpoint, quantize(checkpoint.decoder, to="f32"), target)
        truth = log_probabilities(target, chunks)
        probabilities = np.exp(truth)
        write_gguf(checkpoint, checkpoint.decoder, source)
        print("| Mix | Fallbacks | llama.cpp: MB | KL | pronk: MB | KL | KL, relative |")
        print("|---" * 7 + "|")
        for name in names:
            mix, importance = find_mix(name.removesuffix("+i")), measured if name.endswith("+i") else {}
            cells, divergences = [name, f"{fallback_share(checkpoint.decoder, mix, importance):.0%}"], []
            for make in (peer.quantize, pronk_quantize):
                target.unlink()
                make(source, target, mix, importance)
                divergences.append(np.vecdot(probabilities, truth - log_probabilities(target, chunks)).mean())
                cells += [f"{target.stat().st_size / 1e6:.1f}", f"{divergences[-1]:.4f}"]
            print(f"| {' | '.join(cells)} | {divergences[1] / divergences[0]:.2f} |", flush=True)


if __name__ == "__main__":
    tables = {"tensors": tensors, "models": models, "widening": widening}
    if len(sys.argv) < 2 or sys.argv[1] not in tables:
        sys.exit(__doc__)
    tables[sys.argv[1]](open_checkpoint(smollm2()), *sys.argv[2:])
