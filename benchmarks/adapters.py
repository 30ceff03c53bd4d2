"""What adapters cost. Their weights are random, as only their sizes matter here.

python -m benchmarks.adapters lora MODEL     one adapter, and a batch of eight
python -m benchmarks.adapters xlora MODEL    X-LoRA against a plain step
python -m benchmarks.adapters peft FOLDER    X-LoRA against PEFT's, on a Hugging Face model in float32
python -m benchmarks.adapters gates CONFIG   training an AnyMoE's gates against one pass over its prompts
"""

import argparse
import json
from functools import cache, partial
from statistics import median

import gguf
import numpy as np

import pronk
from benchmarks.race import Race, measure, timed, timer
from benchmarks.rig import Rig
from benchmarks.suite.table import report
from pronk.api.moe import train_moe
from pronk.formats.expert_rows import read_expert_rows
from pronk.formats.safetensors_writer import write_safetensors
from pronk.model.adapters.anymoe_config import read_config
from pronk.model.checkpoint import open_checkpoint
from pronk.model.parts import Linear, find

RANK, N_XLORA_ADAPTERS = 16, 4
_rng = np.random.default_rng(0)


def _noise(*shape):
    return (_rng.random(shape, np.float32) - 0.5) * 0.02


def _factors(source, rank):
    """For every linear map of every layer."""
    for linear in find(open_checkpoint(source).decoder.layers, Linear):
        yield linear, _noise(rank, linear.weight.n_columns), _noise(linear.weight.n_rows, rank)


def write_adapter(source, folder, rank=RANK):
    tensors, targets = {}, set()
    for linear, a, b in _factors(source, rank):
        name = f"base_model.model.{linear.module}"
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        targets.add(name.rpartition(".")[2])
    folder.mkdir(exist_ok=True)
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    config = {"peft_type": "LORA", "r": rank, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_gguf_adapter(source, path, rank=RANK):
    """In float16, as llama.cpp's converter writes it."""
    writer = gguf.GGUFWriter(path, open_checkpoint(source).architecture.gguf_name)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    for linear, *pair in _factors(source, rank):
        for letter, values in zip("ab", pair, strict=True):
            writer.add_tensor(f"blk.{linear.layer}.{linear.role}.weight.lora_{letter}", values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_xlora(source, folder):
    """With layer-wise scalings from a one-layer classifier."""
    decoder = open_checkpoint(source).decoder
    names = [write_adapter(source, folder / str(n)).name for n in range(N_XLORA_ADAPTERS)]
    n_scalings = len(names) * len(list(find(decoder.layers, Linear)))
    write_safetensors(folder / "xlora_classifier.safetensors", {"last.weight": _noise(n_scalings, decoder.width)})
    (folder / "xlora_config.json").write_text(json.dumps({"adapters": names, "layerwise_scalings": True}))
    return folder


def generating(rig, model, n_new, adapters=(None,), prompt_length=1):
    """A timer of generation alone, with a request for each of `adapters`."""

    def seconds():
        options = {"max_tokens": n_new + 1, "temperature": 0, "ignore_eos": True}
        handles = [model.submit(pronk.Request(rig.tokens(prompt_length), options | {"adapter": a})) for a in adapters]
        return median(handle.results()[0].timings.generate_seconds for handle in handles)

    return seconds


def _added_bytes(source, folder):
    decoder = open_checkpoint(source).decoder
    step_bytes = sum(linear.weight.n_bytes for linear in find((decoder.layers, decoder.head), Linear))
    added = sum(file.stat().st_size for file in folder.rglob("adapter_model.safetensors"))
    return f"{added / step_bytes:.1%} more bytes to read"


def lora(source, rig, n_adapters=1, n_requests=1, n_new=24):
    folder, names = write_adapter(source, rig.new_folder()), [str(n) for n in range(n_adapters)]
    model = rig.load(source, adapters=dict.fromkeys(names, folder))  # each is loaded into memory of its own
    ours = generating(rig, model, n_new, [names[n % n_adapters] for n in range(n_requests)])
    base = generating(rig, model, n_new, [None] * n_requests)
    work = f"{n_requests} requests, {n_adapters} adapters" if n_requests > 1 else _added_bytes(source, folder)
    return Race(work, ours, bound="the base", limit=base, tokens=n_new * n_requests)


def xlora(source, rig):
    folder = write_xlora(source, rig.new_folder())
    mixed, plain = (generating(rig, rig.load(source, xlora=each), 16) for each in (folder, None))
    return Race(f"Two passes, and {_added_bytes(source, folder)}", mixed, bound="the base", limit=plain, tokens=16)


def peft(source, rig):
    folder = write_xlora(source, rig.new_folder())

    @cache
    def open_peft():
        import torch
        from peft import XLoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(rig.threads)
        base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_cache=False)
        adapters = {str(n): str(folder / str(n)) for n in range(N_XLORA_ADAPTERS)}
        width = base.config.hidden_size
        config = XLoraConfig(task_type="CAUSAL_LM", hidden_size=width, adapters=adapters, layerwise_scalings=True)
        model = get_peft_model(base, config)
        return lambda ids: model.generate(input_ids=torch.tensor([ids]), max_new_tokens=2, min_new_tokens=2)

    def theirs():
        """PEFT's X-LoRA keeps no cache, so its first two steps are its best, and they stand for all 16."""
        return 8 * timed(open_peft(), rig.tokens(32))

    ours = generating(rig, rig.load(source, xlora=folder, quantize="f32"), 16, prompt_length=32)
    return Race("X-LoRA in float32 after 32 tokens", ours, "PEFT", {"": theirs}, tokens=16)


def gates(path, rig):
    """Both sides load the model. This writes the config's gates again."""
    config = read_config(path)
    prompts = [row.prompt for row in read_expert_rows(config.dataset, len(config.experts) + 1)]

    def one_pass():
        with pronk.load(config.base, progress=False) as model:
            model.embed([model.template.encode([{"role": "user", "content": prompt}]) for prompt in prompts])

    work = f"Training on {len(prompts)} prompts for {config.epochs} epochs"
    return Race(work, timer(train_moe, path), bound="one pass", limit=timer(one_pass), rounds=1)


def main():
    eight = partial(lora, n_adapters=8, n_requests=16, n_new=6)
    cases = {"lora": {"one": lora, "eight": eight}} | {
        race.__name__: {race.__name__: race} for race in (xlora, peft, gates)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("model")
    args = parser.parse_args()
    with Rig() as rig:
        print(report({name: measure(race(args.model, rig)) for name, race in cases[args.case].items()}))


if __name__ == "__main__":
    main()
