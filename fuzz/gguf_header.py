"""The bytes of a GGUF file, vocabulary and all."""

from fuzz.common.models import NOISE, gguf_file, step_on_reference
from fuzz.common.mutate import mutate_header


def mutate(data, random):
    return mutate_header(data, random, len(data))


def seeds():
    whole = gguf_file("gemma3").read_bytes()
    yield whole[: whole.index(NOISE[:64])]


def run(data, folder):
    (folder / "model.gguf").write_bytes(data + 4 * NOISE)
    step_on_reference(folder / "model.gguf")
