"""What adapters cost. Their weights are random, as only their sizes matter here.

python benchmarks/adapters.py lora MODEL     one adapter, and a batch of eight
python benchmarks/adapters.py xlora MODEL    X-LoRA against a plain step
python benchmarks/adapters.py peft FOLDER    X-LoRA against PEFT's, on a Hugging Face model in float32
python benchmarks/adapters.py gates CONFIG   training an AnyMoE's gates against one pass over its prompts
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from timeit import timeit

import numpy as np

import pronk
from pronk.api.moe import train_moe
from pronk.engine.request import Request
from pronk.formats.expert_rows import read_expert_rows
from pronk.formats.safetensors_writer import write_safetensors
from pronk.model.adapters.anymoe_config import read_config
from pronk.model.checkpoint import open_checkpoint
from pronk.model.parts import Decoder, Linear, find

RANK, N_XLORA_ADAPTERS, ROUNDS = 16, 4, 5
rng = np.random.default_rng(0)


def noise(*shape: int) -> np.ndarray:
    return (rng.random(shape, np.float32) - 0.5) * 0.02


def write_adapter(decoder: Decoder, folder: Path) -> int:
    """On every linear map of every layer. Returns its size in bytes."""
    tensors = {}
    for linear in find(decoder.layers, Linear):
        name, (n_out, n_in) = f"base_model.model.{linear.module}", linear.weight.shape
        tensors |= {f"{name}.lora_A.weight": noise(RANK, n_in), f"{name}.lora_B.weight": noise(n_out, RANK)}
    targets = sorted({linear.module.rpartition(".")[2] for linear in find(decoder.layers, Linear)})
    folder.mkdir()
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "target_modules": targets}))
    return sum(values.nbytes for values in tensors.values())


def write_xlora(decoder: Decoder, folder: Path) -> int:
    """With layer-wise scalings from a one-layer classifier."""
    names = [str(n) for n in range(N_XLORA_ADAPTERS)]
    n_bytes = sum(write_adapter(decoder, folder / name) for name in names)
    n_scalings = len(names) * len(list(find(decoder.layers, Linear)))
    write_safetensors(folder / "xlora_classifier.safetensors", {"last.weight": noise(n_scalings, decoder.width)})
    (folder / "xlora_config.json").write_text(json.dumps({"adapters": names, "layerwise_scalings": True}))
    return n_bytes


def step_bytes(decoder: Decoder) -> int:
    return sum(linear.weight.n_bytes for linear in find((decoder.layers, decoder.head), Linear))


def step_seconds(model: pronk.Model, adapters: list[str | None], n_tokens: int, prompt_length: int = 1) -> float:
    """For one step of generation, with a request for each of `adapters`."""
    options = {"max_tokens": n_tokens + 1, "temperature": 0, "ignore_eos": True}
    requests = [Request(rng.integers(100, 1000, prompt_length).tolist(), {**options, "adapter": a}) for a in adapters]
    handles = [model.submit(request) for request in requests]
    return median(handle.results()[0].timings.generate_seconds for handle in handles) / n_tokens


def compare(title: str, first: Callable[[], float], second: Callable[[], float]) -> float:
    """Alternate the two, after a round to warm up, and give the median ratio of their times."""
    rounds = [(first(), second()) for _ in range(ROUNDS + 1)][1:]
    ratio, times = median(b / a for a, b in rounds), [1000 * median(side) for side in zip(*rounds, strict=True)]
    print(f"{title}: {times[0]:.1f} ms and {times[1]:.1f} ms a step, ratio {ratio:.3f}")
    return ratio


def lora(source: str, decoder: Decoder, folder: Path) -> None:
    share = write_adapter(decoder, folder / "lora") / step_bytes(decoder)
    names = [str(n) for n in range(8)]  # each is loaded into memory of its own
    model = pronk.load(source, adapters=dict.fromkeys(names, folder / "lora"), speculate=False)
    ratio = compare("base, adapter", lambda: step_seconds(model, [None], 24), lambda: step_seconds(model, ["0"], 24))
    print(f"  the adapter adds {share:.1%} to the bytes read, and costs {ratio - 1 - share:.1%} beyond that")
    ratio = compare(
        "16 requests: base, eight adapters",
        lambda: step_seconds(model, [None] * 16, 6),
        lambda: step_seconds(model, [*names, *names], 6),
    )
    print(f"  they keep {1 / ratio:.0%} of the base's rate")


def xlora(source: str, decoder: Decoder, folder: Path) -> None:
    share = write_xlora(decoder, folder) / step_bytes(decoder)
    plain, mixed = (pronk.load(source, xlora=each, speculate=False) for each in (None, folder))
    ratio = compare("base, X-LoRA", lambda: step_seconds(plain, [None], 16), lambda: step_seconds(mixed, [None], 16))
    print(f"  the adapters add {share:.1%} to the bytes read; beyond that, a step takes {ratio - share:.2f} plain ones")


def peft(source: str, decoder: Decoder, folder: Path) -> None:
    import torch
    from peft import XLoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    write_xlora(decoder, folder)
    ours = pronk.load(source, xlora=folder, quantize="f32", speculate=False)
    adapters = {str(n): str(folder / str(n)) for n in range(N_XLORA_ADAPTERS)}
    config = XLoraConfig(task_type="CAUSAL_LM", hidden_size=decoder.width, adapters=adapters, layerwise_scalings=True)
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_cache=False), config)

    def peft_step() -> float:
        """PEFT's X-LoRA keeps no cache, so a short context is its best case."""
        tokens, start = torch.randint(100, 1000, (1, 32)), time.perf_counter()
        theirs.generate(input_ids=tokens, max_new_tokens=2, min_new_tokens=2, do_sample=False)
        return (time.perf_counter() - start) / 2

    compare("X-LoRA after 32 tokens: pronk, PEFT", lambda: step_seconds(ours, [None], 16, 32), peft_step)


def gates(path: str) -> None:
    """Both sides load the model. This writes the config's gates again."""
    config = read_config(path)
    prompts = [row.prompt for row in read_expert_rows(config.dataset, len(config.experts) + 1)]

    def one_pass() -> None:
        model = pronk.load(config.base)
        model.embed([model.template.encode([{"role": "user", "content": prompt}]) for prompt in prompts])

    one, training = timeit(one_pass, number=1), timeit(lambda: train_moe(path), number=1)
    print(f"one pass: {one:.1f} s; training for {config.epochs} epochs: {training:.1f} s")


def main() -> None:
    cases = {"lora": lora, "xlora": xlora, "peft": peft}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=[*cases, "gates"])
    parser.add_argument("model")
    args = parser.parse_args()
    if args.case == "gates":
        gates(args.model)
        return
    with tempfile.TemporaryDirectory() as folder:
        cases[args.case](args.model, open_checkpoint(args.model).decoder, Path(folder))


if __name__ == "__main__":
    main()
