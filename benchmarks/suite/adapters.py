"""LoRA, X-LoRA and AnyMoE."""

import json
from functools import cache, partial

from benchmarks import adapters
from benchmarks.contest import Contest
from benchmarks.models import model_file, model_folder
from benchmarks.race import Race, timed, timer
from benchmarks.rig import Rig
from benchmarks.servers import pronk_server
from benchmarks.suite import serving, starting
from pronk.api.moe import train_moe

BASE = "qwen2-q4_k_m"
_MIXTURE = """\
[model]
model_id = {base}
[anymoe]
dataset_json = "prompts.json"
model_ids = ["1", "2"]
[anymoe.config]
expert_type = "lora_adapter"
epochs = 37
"""


@cache
def lora_file(rig):
    return adapters.write_gguf_adapter(model_file(BASE), rig.new_folder() / "lora.gguf", rank=24)


@cache
def with_lora(rig):
    return Contest(rig, BASE, prompt=43, new=11, lora=lora_file(rig))


def start_with_lora(rig):
    ours = partial(starting.run, rig, model_file(BASE), "--adapter", f"lora={lora_file(rig)}")
    theirs = starting.peer_start(rig, model_file(BASE), lora=lora_file(rig))
    return Race("`pronk run` for one token", ours, "llama.cpp", theirs, rounds=3)


def serve_lora(rig):
    flags = ["--adapter", f"lora={lora_file(rig)}", "--no-speculate", *rig.flags()]
    port, _ = rig.enter_context(pronk_server(model_file(BASE), "--alias", "base", *flags))

    def seconds(name):
        body = {"model": name, "prompt": rig.tokens(3), "max_tokens": 11, "ignore_eos": True}
        return timed(serving.post, port, "/v1/completions", body)

    return Race("11 new tokens", partial(seconds, "lora"), bound="the base", limit=partial(seconds, "base"), tokens=11)


def merging(rig):
    base = model_folder("qwen3")
    adapter = adapters.write_adapter(base, rig.new_folder(), rank=24)

    def ours():
        with Rig(rig.threads) as own:
            own.load(base, merge=adapter)

    def theirs():
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter).merge_and_unload()

    return Race("Load BF16, and merge rank 24", timer(ours), "PEFT", {"": timer(theirs)}, rounds=3)


@cache
def mixture_config(rig):
    base, folder = model_folder("qwen3"), rig.new_folder()
    for expert in "12":
        adapters.write_adapter(base, folder / expert)
    rows = [{"prompt": rig.words(7), "expert": n % 3} for n in range(21)]
    (folder / "prompts.json").write_text(json.dumps({"rows": rows}))
    (folder / "anymoe.toml").write_text(_MIXTURE.format(base=json.dumps(str(base))))
    train_moe(folder / "anymoe.toml")
    return folder / "anymoe.toml"


def mixture(rig):
    models = [rig.load(model_folder("qwen3"), anymoe=each) for each in (mixture_config(rig), None)]
    ours, base = (adapters.generating(rig, model, 23) for model in models)
    return Race("Three experts in each layer", ours, bound="the base", limit=base, tokens=23)


GROUPS = [
    {
        "adapter/api/lora-prompt": lambda rig: with_lora(rig).prompts(),
        "adapter/api/lora-generate": lambda rig: with_lora(rig).generation(),
        "adapter/cli/lora": start_with_lora,
        "adapter/server/lora": serve_lora,
        "adapter/api/lora-many": lambda rig: adapters.lora(model_file("qwen3-q8_0"), rig, 19, 23, 7),
        "adapter/api/anymoe-train": lambda rig: adapters.gates(mixture_config(rig), rig),
        "adapter/api/anymoe-generate": mixture,
    },
    {"adapter/api/xlora": lambda rig: adapters.peft(model_folder("qwen3"), rig), "adapter/api/merge": merging},
]
