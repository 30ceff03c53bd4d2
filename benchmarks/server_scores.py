"""Check that lm-evaluation-harness scores each item through `pronk serve` as it does through transformers.

    pip install "lm-eval[api]" accelerate
    python -m benchmarks.server_scores MODEL_FOLDER

The tasks are made here, from arithmetic: one of multiple choice and one of generation. Both sides use float32.
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval
import numpy as np

from benchmarks.servers import pronk_server

TOLERANCE = 1e-3


def write_tasks(folder):
    pairs = [(a, b) for a in (1, 4, 12) for b in (2, 3, 7, 30)]
    rows = [
        {"text": f"Q: What is {a} + {b}?\nA:", "choices": [f"{a} + {b} = {a + b}", str(a * b), "none"]}
        for a, b in pairs
    ]
    (path := Path(folder, "sums.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "test_split": "test", "doc_to_text": "text"}
    common["dataset_kwargs"] = {"data_files": {"test": str(path)}, "cache_dir": folder}
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    write["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 8, "do_sample": False}
    return [
        common | choose | {"metric_list": [{"metric": "acc"}]},
        common | write | {"metric_list": [{"metric": "exact_match"}]},
    ]


def answers(folder, backend, settings, **options):
    samples = lm_eval.simple_evaluate(backend, settings, write_tasks(folder), bootstrap_iters=0, **options)["samples"]
    choose, write = (sorted(samples[task], key=lambda item: item["doc_id"]) for task in ("choose", "write"))
    return np.array([item["filtered_resps"] for item in choose], float), [item["filtered_resps"] for item in write]


def main(model):
    with tempfile.TemporaryDirectory() as folder:
        expected, expected_texts = answers(folder, "hf", {"pretrained": model, "dtype": "float32"}, device="cpu")
        with pronk_server(model, "--quantize", "f32", "--alias", "tested") as (port, _):
            settings = {"model": "tested", "base_url": f"http://127.0.0.1:{port}/v1/completions", "num_concurrent": 2}
            scores, texts = answers(folder, "local-completions", settings, batch_size=4)
    gap, greedy = np.abs(scores - expected)[..., 0].max(), (scores == expected)[..., 1]
    n_same = sum(a == b for a, b in zip(texts, expected_texts, strict=True))
    print(f"largest difference in log-likelihood over {greedy.size} choices: {gap:.1e}")
    print(f"same greedy flags: {greedy.sum()} of {greedy.size}; same generated texts: {n_same} of {len(texts)}")
    sys.exit(not (gap < TOLERANCE and greedy.all() and n_same == len(texts)))


if __name__ == "__main__":
    main(*sys.argv[1:])
