"""Prompts, generation, long contexts, batches and experts, in each family's shape."""

from dataclasses import replace
from functools import cache, partial

from benchmarks.contest import Contest
from benchmarks.suite.starting import llama2c_gguf

contest = cache(Contest)


def prompts(name, job, rig):
    return contest(rig, name, **job).prompts()


def generation(name, job, rig):
    return contest(rig, name, **job).generation()


def both(name, features=("prompt", "generate"), **job):
    return {
        f"{feature}/api/{name}": partial(race, name, job)
        for feature, race in zip(features, (prompts, generation), strict=True)
    }


def batch(name, sequences, new):
    """Prompts of one token, so that nothing but generation is timed."""
    return {
        f"batch/api/{name}-{sequences}": partial(generation, name, {"prompt": 1, "new": new, "sequences": sequences})
    }


def long_reply(rig):
    return replace(contest(rig, llama2c_gguf(), prompt=3, new=419).generation(), rounds=1)


GROUPS = [
    both("gemma3-q8_0", prompt=211, new=23),
    both("qwen2-q4_k_m", prompt=77, new=13),
    both("llama3-q4_k_m", prompt=45, new=9),
    both("starcoder2-q4_0", prompt=91, new=19),
    both("qwen3-bf16", prompt=173, new=29),
    both("qwen3moe-q4_k_m", ("experts-prompt", "experts-generate"), prompt=149, new=29)
    | batch("qwen3moe-q4_k_m", 7, 9),
    both("qwen3-q8_0", ("long-prompt", "long-generate"), depth=3552, prompt=117, new=21),
    {
        "generate/api/memory-limit": partial(
            generation, "qwen2-q4_k_m", {"prompt": 5, "new": 11, "memory_limit": "680MB", "context": 211}
        )
    },
    both("gemma3-q8_0", ("long-prompt", "long-generate"), depth=1056, prompt=59, new=13),  # past its window
    {
        "long-generate/api/reply": long_reply,
        "prompt/api/short": partial(prompts, "qwen2-q4_k_m", {"prompt": 7, "new": 0}),
        # As in a chat, what is cached ends inside a page.
        "prompt/api/next-turn": partial(prompts, "qwen3-q8_0", {"depth": 401, "prompt": 13, "new": 0}),
    },
    batch("qwen2-q4_k_m", 3, 7) | batch("gemma3-q8_0", 13, 5) | batch("qwen3-q8_0", 53, 5),
]
