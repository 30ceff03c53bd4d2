"""Test data that lives outside the repository, and system packages. Absent, they skip a test; under CI they fail it."""

import os
from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def data(relative):
    require((DATA / relative).exists(), f"needs ../shared/data/{relative}")
    return DATA / relative


def smollm2(size="135M"):
    """The folder of a trained model, downloaded once."""
    from huggingface_hub import snapshot_download

    try:
        repo = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        return Path(snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"]))
    except OSError as error:
        require(False, f"needs SmolLM2 from the hub: {error}")
