"""The wheel works outside the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

from tests.shared import data, smollm2

ROOT = Path(__file__).parent.parent


def test_the_wheel_is_pure_python_and_runs_a_model_with_only_its_own_dependencies(tmp_path):
    def run(*command):
        return subprocess.run(
            command, check=True, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        ).stdout

    story = data("stories260K/stories260K.bin")
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("pronk-*-py3-none-any.whl")
    assert "pronk/server/page/index.html" in zipfile.ZipFile(wheel).namelist()
    run(sys.executable, "-m", "venv", "--without-pip", "bare")
    programs = tmp_path / "bare" / ("Scripts" if sys.platform == "win32" else "bin")
    run(sys.executable, "-m", "pip", "--python", "bare", "install", "--quiet", "--no-compile", wheel)
    told = run(programs / "pronk", "run", story, "-t", "0", "-n", "200")
    assert told.splitlines() == data("stories260K/expected_greedy_200.txt").read_bytes().splitlines()
    assert b"Paris" in run(programs / "pronk", "run", smollm2(), "What is the capital of France?", "-t", "0")
    assert b'pip install ".[webgpu]"' in run(programs / "pronk", "devices")
