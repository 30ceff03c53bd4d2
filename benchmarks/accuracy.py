"""KL divergence from float32 on WikiText-2, for pronk and llama.cpp running the same file. Prints a Markdown table.

python -m benchmarks.accuracy 135m-q8_0 135m-q4_0 1b-q4_k_m

A model with random weights is judged against its own file's weights in float32, which isolates the kernels' error.
"""

import argparse

import numpy as np

import pronk
from benchmarks.models import SHAPES, model_file
from benchmarks.peer import BatchedPeer
from pronk.jit.cores import usable_cores
from tests.shared import data, smollm2


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="SIZE-MIX as in benchmarks/models.py")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=128, help="tokens in a passage; its second half is scored")
    parser.add_argument("--kv-type", help="pronk's; llama.cpp keeps float16")
    args = parser.parse_args()
    tokens = pronk.load_tokenizer(smollm2()).encode(data("text/wiki.test.raw").read_text(encoding="utf-8"))
    passages = [tokens[n * len(tokens) // args.passages :][: args.length] for n in range(args.passages)]

    def predictions(model):
        return np.concatenate([model.logits(passage, last=args.length // 2) for passage in passages])

    print("| Model | pronk | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    truths = {}
    for name in args.models:
        path, size = model_file(name), name.split("-")[0]
        source = path if size in SHAPES else smollm2(size.upper())
        if source not in truths:
            truths = {source: log_softmax(predictions(pronk.load(source, quantize="f32", progress=False)))}
        truth, peer = truths[source], BatchedPeer(path, threads=usable_cores(), context=args.length)
        ours, theirs = (
            np.vecdot(np.exp(truth), truth - log_softmax(predictions(model))).mean()
            for model in (pronk.load(path, kv_type=args.kv_type, progress=False), peer)
        )
        peer.close()
        print(f"| {name} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
