"""Tells a model from one that has since been saved over it, but not from a copy of itself."""

from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path

_MODEL_FILES = ("*.safetensors", "*.gguf", "*.onnx*", "*config.json", "tokenizer.*", "*.jinja")
_SAMPLES, _SAMPLE_BYTES = 512, 4096  # so a file of up to 2 MiB is read whole


def fingerprint(paths: Iterable[Path]) -> str:
    digest = blake2b(digest_size=8)
    for path in paths:
        files = sorted(file for pattern in _MODEL_FILES for file in path.glob(pattern)) if path.is_dir() else [path]
        for file in filter(Path.is_file, files):
            size = file.stat().st_size
            digest.update(size.to_bytes(8))
            with file.open("rb", buffering=0) as source:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    source.seek(offset)
                    digest.update(source.read(_SAMPLE_BYTES))
    return digest.hexdigest()
