"""From nothing to a first token: starting the commands, and loading each format. Files are in the page cache."""

from contextlib import closing
from functools import partial

from benchmarks.models import cached, llama2c_file, model_file, model_folder
from benchmarks.race import Race, timed, timer
from benchmarks.rig import Rig, command, python
from pronk.model.mixes import find_mix

PROMPT = "The lighthouse keeper counted the ships that passed before dawn, and"
_SCRIPT = """\
import sys, llama_cpp
path, prompt, n = sys.argv[1], sys.argv[2], int(sys.argv[3])
llama_cpp.Llama(path, n_threads=n, n_threads_batch=n, verbose=False)(prompt, max_tokens=1)"""


def peer_start(rig, path, choices=(True, False), lora=None):
    """In this process, since llama.cpp's own programs do not wait for Python.

    By default it repacks the weights, as it does for every other row. Otherwise it only maps the file, and runs slower.
    """

    def seconds(repack):
        def first_token(open_peer):
            with closing(open_peer(path, threads=rig.threads, context=256, repack=repack, lora=lora)) as peer:
                peer.feed(peer.encode(PROMPT))

        return timed(first_token, rig.llama_cpp.BatchedPeer)

    return {"repacking" if repack else "not repacking": partial(seconds, repack) for repack in choices}


def run(rig, path, *extra, **variables):
    flags = ["-m", "generate", "--max-tokens", 1, *rig.flags(), *extra]
    return timed(command, "run", path, PROMPT, *flags, **variables)


def help_text(rig):
    return Race("`pronk --help`", timer(command, "--help"), bound="bare Python", limit=timer(python, "-c", ""))


def start(name, rig):
    path = model_file(name)
    return Race("`pronk run` for one token", partial(run, rig, path), "llama.cpp", peer_start(rig, path), rounds=3)


def start_beside_script(name, rig):
    path = model_file(name)

    def theirs():
        rig.llama_cpp  # noqa: B018 (raises if it is missing)
        return timed(python, "-c", _SCRIPT, path, PROMPT, rig.threads)

    return Race(
        "`pronk run` for one token", partial(run, rig, path), "a llama-cpp-python script", {"": theirs}, rounds=3
    )


def first_start(name, rig):
    path = model_file(name)

    def ours():
        return run(rig, path, PRONK_CACHE=str(rig.new_folder()))

    return Race("`pronk run` with no kernel cache", ours, "llama.cpp", peer_start(rig, path), rounds=1)


def first_token(rig, source, **options):
    with Rig(rig.threads) as own:
        own.load(source, **options).generate(PROMPT, max_tokens=1)


def load(rig, source, gguf, choices=(True, False)):
    """llama.cpp reads only GGUF, so it has the same weights in that."""
    peer = "llama.cpp" if source == gguf else "llama.cpp on a GGUF of it"
    return Race("Load, and one token", timer(first_token, rig, source), peer, peer_start(rig, gguf, choices), rounds=3)


def load_gguf(name, rig, choices=(True, False)):
    return load(rig, model_file(name), model_file(name), choices)


def load_safetensors(rig):
    return load(rig, model_folder("qwen3"), model_file("qwen3-bf16"))


def llama2c_gguf():
    return cached("llama2c-f32.gguf", lambda path: command("convert", llama2c_file(), path))


def load_llama2c(rig):
    return load(rig, llama2c_file(), llama2c_gguf())


def load_quantizing(rig):
    source, target = model_file("qwen3-bf16"), rig.new_folder() / "model.gguf"

    def theirs():
        quantizing = timed(rig.llama_cpp.quantize, source, target, find_mix("q4_0"), threads=rig.threads)
        return quantizing + peer_start(rig, target)["not repacking"]()

    ours = timer(first_token, rig, source, quantize="q4_0")
    return Race("Quantize BF16 to Q4_0, load, and one token", ours, "llama.cpp", {"": theirs}, rounds=3)


GROUPS = [
    {
        "start/cli/help": help_text,
        "start/cli/qwen3-q8_0": partial(start, "qwen3-q8_0"),
        "start/cli/llama3-q4_k_m": partial(start, "llama3-q4_k_m"),
        "start/cli/llama3-q4_k_m-script": partial(start_beside_script, "llama3-q4_k_m"),
        "start/cli/llama3-q4_k_m-first": partial(first_start, "llama3-q4_k_m"),
        **{f"load/api/{name}": partial(load_gguf, name) for name in ("gemma3-q8_0", "qwen2-q4_k_m", "qwen3moe-q4_k_m")},
        "load/api/qwen3moe-q4_k_m-default": partial(load_gguf, "qwen3moe-q4_k_m", choices=[True]),
        "load/api/safetensors": load_safetensors,
        "load/api/llama2c": load_llama2c,
        "load/api/quantizing": load_quantizing,
    }
]
