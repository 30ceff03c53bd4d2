"""llama2.c's small models in float32, by four means: python -m benchmarks.stories

pronk's CPU kernels and its NumPy reference run through `generate`. The last is one pass in plain Python loops.
"""

import math
import time

from benchmarks.models import model_file
from benchmarks.race import Race, each_attention, measure, timed, timer
from benchmarks.rig import RAW, SAMPLING, Rig
from pronk.backends.reference.forward import forward
from pronk.model.checkpoint import open_checkpoint
from tests.shared import data


def plain_python_rate(decoder):
    """A first token, whose attention is just its own value. Turning weights into lists is not timed."""
    seconds = 0.0

    def multiply(linear, x):
        nonlocal seconds
        rows, out = linear.weight.to_floats().tolist(), []
        began = time.perf_counter()
        for row in rows:
            total = 0.0
            for j in range(len(x)):
                total += row[j] * x[j]
            out.append(total)
        seconds += time.perf_counter() - began
        return out

    def normed(x, norm):
        inverse = 1 / math.sqrt(sum(v * v for v in x) / len(x) + norm.eps)
        return [v * inverse * gain for v, gain in zip(x, norm.gain.to_floats().tolist(), strict=True)]

    x = decoder.embedding.weight.slice_rows(1, 1).to_floats()[0].tolist()
    for layer in decoder.layers:
        attention, block, heads = layer.attention, layer.feed_forward, layer.attention.heads
        _, _, v = (multiply(each, normed(x, layer.attention_norm)) for each in (attention.q, attention.k, attention.v))
        sharing = heads.n_heads // heads.n_kv_heads
        mixed = [v[head // sharing * heads.size + d] for head in range(heads.n_heads) for d in range(heads.size)]
        x = [a + b for a, b in zip(x, multiply(attention.out, mixed), strict=True)]
        gate, up = (multiply(each, normed(x, layer.feed_forward_norm)) for each in (block.gate, block.up))
        inner = [g / (1 + math.exp(-g)) * u for g, u in zip(gate, up, strict=True)]
        x = [a + b for a, b in zip(x, multiply(block.down, inner), strict=True)]
    logits = multiply(decoder.head, normed(x, decoder.final_norm))
    assert abs(forward(decoder, [1]).logits[0] - logits).max() < 1e-3
    return 1 / seconds


def race(rig, path, n_new):
    model = rig.load(path)
    ours = timer(model.generate, [1], max_tokens=n_new, **RAW)
    if path.suffix != ".gguf":
        return Race("", ours, tokens=n_new)
    peer = rig.peer(path, context=512)
    theirs = each_attention(lambda flash: peer.use(flash).generate([[1]], n_new, **SAMPLING)[1])
    return Race("", ours, "llama.cpp", theirs, tokens=n_new)


def main():
    print("| Model | pronk | llama.cpp | Ratio | Reference | Python loops | pronk over loops |")
    print("|---" + "|--:" * 6 + "|")
    for name, n_new in [("stories260K", 256), ("15m-f32", 256), ("110m-f32", 64)]:
        path = data("stories260K/stories260K.bin") if name == "stories260K" else model_file(name)
        with Rig() as rig:
            result, reference = measure(race(rig, path, n_new)), rig.load(path, device="reference")
            numpy = 32 / min(timed(reference.generate, [1], max_tokens=32, **RAW) for _ in range(2))
        ours, loops = result.rate(result.ours), plain_python_rate(open_checkpoint(path).decoder)
        versus = f"{result.rate(result.theirs):,.0f} | {result.ratio:.2f}x" if result.theirs else "|"
        print(f"| {name} | {ours:,.0f} | {versus} | {numpy:,.0f} | {loops:.2f} | {ours / loops:,.0f}x |", flush=True)


if __name__ == "__main__":
    main()
