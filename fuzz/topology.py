"""A topology's YAML."""

from pronk.model.topology import read_topology


def seeds():
    yield b"0-1:\n  isq: Q4K\n  device: cuda[0]\n1: {isq: q8_0}\n"
    yield b"'/(?i)mlp\\.(up|gate)_proj/': &a\n  isq: F16\n'/lm_head/': *a\n2 - 4:\n"


def run(data, folder):
    (folder / "topology.yml").write_bytes(data)
    read_topology(folder / "topology.yml")
