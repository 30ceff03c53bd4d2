"""What a constraint costs, alone and in a real step: python -m benchmarks.constraints [MODEL]

What a constraint adds is the extra time that a step spends outside the kernels, as a share of a step without it.
It is measured while the model writes freely, with its default sampling and greedily. The constraint's own work is that
of following a sample text with a mask at every step, which is the most that it can need.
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
RECORD_PROMPT = "Maria Gonzalez, 34, is a baker and teacher in Buenos Aires. Her record as JSON:\n"
SUMMARY_PROMPT = "Maria Gonzalez is a baker in Buenos Aires. Her day, in one long sentence:\n"
PROGRAM_PROMPT = "#include <stdlib.h>\n\n/* Sorts the values in place, by insertion. */\n"
PROMPTS = {RECORD: RECORD_PROMPT, SUMMARY: SUMMARY_PROMPT, PROGRAM: PROGRAM_PROMPT}
N_TOKENS = 48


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


def step_seconds(model, prompt, **options):
    """The steps of one generation, and their seconds: in all, and outside the kernels."""
    before, began = model.stats(), time.perf_counter()
    model.generate(prompt, max_tokens=N_TOKENS, **options)
    seconds, after = time.perf_counter() - began, model.stats()
    return np.array([after.steps - before.steps, seconds, seconds - after.computing_seconds + before.computing_seconds])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="360m-q8_0", help="a file, or a name from benchmarks.models")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    model = pronk.load(model_file(args.model), speculate=False)
    compiler = ConstraintCompiler(model.tokenizer, model.vocab_size, model.tokenizer.end_ids)
    print(f"The vocabulary's trie: {seconds_for(compiler.start, pronk.Regex('a')) * 1e3:.0f} ms\n")
    n_steps, seconds, outside = sum(
        step_seconds(model, "\n", seed=seed, ignore_eos=True) for seed in range(args.rounds)
    )
    step, usual = seconds / n_steps, outside / n_steps
    print("| Constraint | Compiling | Its own work | Added, sampling | Added, greedy |")
    print("|---|---|---|---|---|")
    mask = np.zeros(-(-model.vocab_size // 32), np.uint32)
    for name, (constraint, text) in cases().items():
        ids, compiling = model.tokenizer.encode(text), seconds_for(compiler.start, constraint)
        own = median(walk(compiler.start(constraint), ids, mask) for _ in range(args.rounds))
        model.generate(PROMPTS[text], max_tokens=1, constraint=constraint)  # the model compiles it too
        figures = [f"{compiling * 1e3:.0f} ms", f"{own * 1e3:.2f} ms"]
        for runs in ([{"seed": seed} for seed in range(args.rounds)], [{"temperature": 0}]):
            timings = [step_seconds(model, PROMPTS[text], constraint=constraint, **run) for run in runs]
            figures.append(f"{(median(outside / n_steps for n_steps, _, outside in timings) - usual) / step:.1%}")
        print(f"| {name} | {' | '.join(figures)} |")
    print(f"\nA step without a constraint: {step * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
