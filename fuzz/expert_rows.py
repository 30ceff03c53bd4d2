"""The prompts that train an AnyMoE's gates, in CSV and JSON."""

from fuzz.common.mutate import mutate_json
from pronk.formats.expert_rows import read_expert_rows


def mutate(data, random):
    at = random.randint(0, len(data))
    mark = random.choice([b'"', b",", b";", b"\n", b"\r", b"\xef\xbb\xbf", b"prompt", b"expert", b"9" * 5000])
    return mutate_json(data, random) if data.startswith(b"{") else data[:at] + mark + data[at:]


def seeds():
    yield b'A title\nprompt;expert\n"one;\n""two""";1\nthree;0,0\n'
    yield b'{"rows": [{"prompt": "one", "expert": 1, "image_urls": []}]}'


def run(data, folder):
    (folder / "rows").write_bytes(data)
    read_expert_rows(folder / "rows", 2)
