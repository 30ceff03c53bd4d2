"""What a constraint costs, alone and in a real step: python -m benchmarks.constraints [MODEL]

The model is steered along one sample text, with the constraint and without. What the constraint adds is the difference
in the time that a step spends outside the model's kernels, as a share of a step without it.
"""

import argparse
import json
import time
from statistics import median

import numpy as np

import pronk
from benchmarks.models import model_file
from pronk.engine.constraints import ConstraintCompiler
from tests.shared import data

SUMMARY = "She runs a small bakery near the old harbour and teaches evening classes on bread."
RECORD = json.dumps(
    {"name": "Maria Gonzalez", "age": 34, "city": "Buenos Aires", "summary": SUMMARY, "tags": ["baker", "teacher"]}
)
PROGRAM = """\
int sum(int *values, int count) {
    int total = 0;
    while (count--) total += values[count];
    printf("total is %d", total);
    return total;
}
"""


def cases():
    def record(**fields):
        return pronk.JsonSchema(
            {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        )

    def text(**limits):
        return {"type": "string", **limits}

    plain = record(
        name=text(), age={"type": "integer"}, city=text(), summary=text(), tags={"type": "array", "items": text()}
    )
    bounded = record(
        name=text(maxLength=40),
        age={"type": "integer", "minimum": 0, "maximum": 120},
        city=text(pattern="^[A-Za-z ]+$"),
        summary=text(maxLength=100),
        tags={"type": "array", "items": text(maxLength=20)},
    )
    return {
        "Schema of five fields: strings, an integer, an array": (plain, RECORD),
        "The same with lengths, a range and a pattern": (bounded, RECORD),
        "Any JSON object": (pronk.JsonSchema({"type": "object"}), RECORD),
        "llama.cpp's `json.gbnf`": (pronk.Grammar.from_file(data("grammars/gbnf/json.gbnf")), RECORD),
        r"Regex `[A-Z][a-z ,]{0,200}\.`": (pronk.Regex(r"[A-Z][a-z ,]{0,200}\."), SUMMARY),
        "AICI's `c.y`": (pronk.Grammar.from_file(data("grammars/yacc/c.y")), PROGRAM),
    }


def seconds_for(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def walk(matcher, ids, mask):
    """The constraint's own work for each step, in seconds: mask, advance and forced text."""
    began, n_steps, n_taken = time.perf_counter(), 0, 0
    while n_taken < len(ids):
        matcher.fill_mask(mask.ctypes.data)
        matcher.consume(ids[n_taken])
        for token in (forced := matcher.forced_tokens()):
            matcher.consume(token)
        n_steps, n_taken = n_steps + 1, n_taken + 1 + len(forced)
    return (time.perf_counter() - began) / n_steps


def steered(model, ids, constraint):
    """The number of steps that write `ids`, then the seconds of each: in all, and outside the kernels."""
    prompt = model.tokenizer.encode("\n")

    def steer(so_far, logits):
        logits[ids[len(so_far) - len(prompt)]] = 1e4

    before, began = model.stats(), time.perf_counter()
    out = model.generate(prompt, temperature=0, max_tokens=len(ids), logits_function=steer, constraint=constraint)
    seconds, after = time.perf_counter() - began, model.stats()
    assert out.tokens == ids
    n_steps = after.steps - before.steps
    return n_steps, seconds / n_steps, (seconds - after.computing_seconds + before.computing_seconds) / n_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="360m-q8_0", help="a file, or a name from benchmarks.models")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    model = pronk.load(model_file(args.model), speculate=False)
    compiler = ConstraintCompiler(model.tokenizer, model.vocab_size, model.tokenizer.end_ids)
    print(f"The vocabulary's trie: {seconds_for(compiler.start, pronk.Regex('a')) * 1e3:.0f} ms\n")
    print("| Constraint | Compiling | Its own work | Added to a step | Steps for the text's tokens |")
    print("|---|---|---|---|---|")
    mask, plain_steps = np.zeros(-(-model.vocab_size // 32), np.uint32), []
    for name, (constraint, text) in cases().items():
        ids, compiling = model.tokenizer.encode(text), seconds_for(compiler.start, constraint)
        own = median(walk(compiler.start(constraint), ids, mask) for _ in range(args.rounds))
        model.generate(max_tokens=1, constraint=constraint)  # the model compiles it too
        shares = []
        for _ in range(args.rounds):
            _, step, outside = steered(model, ids, None)
            n_steps, _, constrained = steered(model, ids, constraint)
            shares.append((constrained - outside) / step)
            plain_steps.append(step)
        figures = f"{compiling * 1e3:.0f} ms | {own * 1e3:.2f} ms | {median(shares):.1%} | {n_steps} for {len(ids)}"
        print(f"| {name} | {figures} |")
    print(f"\nA step without a constraint: {median(plain_steps) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
