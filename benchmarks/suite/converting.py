"""`pronk convert`, with its start-up. pronk also waits until its file is on the disk, which llama.cpp does not."""

import os
import shutil
from functools import partial

from benchmarks.models import model_file, model_folder
from benchmarks.race import Race, timed
from benchmarks.rig import Rig, command
from pronk.model.mixes import find_mix


def writing(write):
    """A timer of `write(path)`, with a new path each time."""

    def seconds():
        with Rig() as rig:
            return timed(write, rig.new_folder() / "out")

    return seconds


def convert(rig, source, *flags):
    return writing(lambda path: command("convert", source, path, *flags))


def quantize(mix, rounds, rig):
    source = model_file("qwen3-bf16")
    theirs = writing(lambda path: rig.llama_cpp.quantize(source, path, find_mix(mix), threads=rig.threads))
    ours = convert(rig, source, "--quantize", mix)
    return Race(f"113M weights from BF16 to {mix.upper()}", ours, "llama.cpp", {"": theirs}, rounds=rounds)


def to_gguf(rig):
    def copy(path):
        with shutil.copy(model_folder("qwen3") / "model.safetensors", path).open("r+b") as file:
            os.fsync(file.fileno())

    ours = convert(rig, model_folder("qwen3"))
    return Race("226 MB of safetensors to GGUF", ours, bound="copying it", limit=writing(copy), rounds=3)


GROUPS = [
    {
        "convert/cli/q8_0": partial(quantize, "q8_0", 3),
        "convert/cli/q4_k_m": partial(quantize, "q4_k_m", 1),
        "convert/cli/gguf": to_gguf,
    }
]
