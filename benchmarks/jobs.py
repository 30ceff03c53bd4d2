"""What speculation, the prefix cache and the scheduler do for real jobs: python -m benchmarks.jobs [JOB...]

rewrite, prose: SmolLM2-360M with and without speculation.    turn: a second turn on 2,000 tokens.
overhead: the share of a step of 64 sequences that is not the model's arithmetic.
"""

import inspect
import statistics
import sys
import textwrap
import time
from dataclasses import replace

import numpy as np

import pronk
from benchmarks.models import model_file
from pronk.api.load import load_onto
from pronk.api.runners import make_runner
from pronk.quant.tensor import Tensor
from tests.shared import data

ROUNDS = 5
TOPICS = ("a lighthouse keeper", "why bread rises", "a trip to the moon", "learning the violin", "how rivers form")


def wikipedia(start, n_characters):
    return " ".join(data("text/wiki.test.raw").read_text(encoding="utf-8")[start:][:n_characters].split())


def compare_speculation(name, title, questions, n_new, **sampling):
    path = model_file(name)
    models = [pronk.load(path, device="cpu", speculate=speculate) for speculate in (True, False)]
    rates = []
    for question in questions:
        guessed, plain = replies = [model.chat(question, max_tokens=n_new, **sampling) for model in models]
        assert guessed.tokens == plain.tokens
        rates.append([(len(reply.tokens) - 1) / reply.timings.generate_seconds for reply in replies])
    on, off = np.array(rates).T
    ratios = " ".join(f"{ratio:.2f}" for ratio in on / off)
    print(f"{name}, {title}: {np.median(on):.0f} tok/s, {np.median(on / off):.2f}x plain generation ({ratios})")


def rewrite():
    functions = (textwrap.dedent, textwrap.indent, statistics.median, statistics.mean, statistics.geometric_mean)
    ask = "```python\n{}```\nRewrite this whole function with the name `{}2`."
    edits = [ask.format(inspect.getsource(function), function.__name__) for function in functions]
    quotes = [f"{wikipedia(200_000 * n + 5000, 700)}\n\nRepeat the text above word for word." for n in range(ROUNDS)]
    for name in ("360m-bf16", "360m-q8_0"):
        compare_speculation(name, "rewriting a function", edits, 160, temperature=0)
        compare_speculation(name, "quoting a document", quotes, 128, temperature=0)


def prose():
    compare_speculation("360m-q8_0", "free prose", [f"Write about {topic}." for topic in TOPICS], 128, seed=1)


def turn():
    model, ratios = pronk.load(model_file("135m-q8_0"), device="cpu"), []
    for n in range(ROUNDS):
        document = model.tokenizer.decode(model.tokenizer.encode(wikipedia(100_000 * n, 12_000))[:1960])
        messages = [{"role": "user", "content": f"{document}\n\nWhat is this about?"}]
        first = model.chat(messages, max_tokens=16, temperature=0)
        second = model.chat([*messages, first.message, {"role": "user", "content": "Say more."}], max_tokens=1)
        ratios.append(first.timings.prompt_seconds / second.timings.prompt_seconds)
    print(f"a second turn on {second.n_cached_tokens:,} cached tokens starts {statistics.median(ratios):.0f}x sooner")


def overhead():
    def with_vocabulary(size):
        def make(decoder, *rest):
            table = decoder.embedding.weight
            rows = np.resize(table.read(0, table.n_rows), (size, table.row_bytes))
            wide = Tensor(table.name, table.format, (size, table.n_columns), lambda start, stop: rows[start:stop])
            ends = {name: replace(getattr(decoder, name), weight=wide) for name in ("embedding", "head")}
            return make_runner(replace(decoder, **ends), *rest)

        return make

    for name, size in [("135m-q4_0", 49152), ("135m-q4_0", 150_000), ("1b-q4_0", 150_000)]:
        model = load_onto(with_vocabulary(size), model_file(name), {"device": "cpu"}, False)
        prompts, options = [[100 + n] for n in range(64)], {"ignore_eos": True, "temperature": 0.8, "top_p": 0.9}
        model.generate_many(prompts, max_tokens=1, progress=False, **options)
        began, before = time.perf_counter(), model.stats()
        model.generate_many(prompts, max_tokens=16, progress=False, **options)
        share = 1 - (model.stats().computing_seconds - before.computing_seconds) / (time.perf_counter() - began)
        print(f"{name}, a vocabulary of {size:,}, 64 sequences: {share:.1%} of a step is scheduling and sampling")


if __name__ == "__main__":
    for job in sys.argv[1:] or ("rewrite", "prose", "turn", "overhead"):
        {"rewrite": rewrite, "prose": prose, "turn": turn, "overhead": overhead}[job]()
