import shutil

import pytest

from tests.model.adapters.peft_models import lora
from tests.server.coder import write_coder
from tests.server.process import KEY, serve
from tests.shared import smollm2
from tests.tiny import tiny_model


@pytest.fixture(scope="package")
def smol():
    """A trained model, with every default."""
    with serve(smollm2(), "--alias", "smol") as server:
        yield server


@pytest.fixture(scope="package")
def coder_folder(tmp_path_factory):
    return write_coder(tmp_path_factory.mktemp("models") / "coder", "starcoder2")


@pytest.fixture(scope="package")
def adapter_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("first", "second"), 1):
        shutil.copytree(lora("llama", seed).path, folder / name)
    return folder


@pytest.fixture(scope="package")
def tiny(coder_folder, adapter_dir):
    """Two random models, llama and coder, behind a key."""
    flags = ["--api-key", KEY, "--adapter-dir", adapter_dir, "--adapter", f"tuned={adapter_dir / 'first'}"]
    flags += ["--allow-origin", "https://friend.example", "--allow-host", "box.example", "--alias", "gpt-*"]
    with serve(tiny_model("llama").path, coder_folder, *flags) as server:
        yield server
