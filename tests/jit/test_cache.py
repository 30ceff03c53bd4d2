import os
import subprocess
import sys

PROGRAM = """
import numpy as np
from pronk.jit import Call, i64, kernel, shared_team

@kernel(i64.ptr)
def fill(value):
    print("traced", end=" ")
    def body(item, x):
        x[item] = value + 0
    return body

x = np.zeros(1, np.int64)
shared_team(1).call(Call(fill(7), [x]))
print(x[0], end="")
"""


def start(folder, cache):
    command, environment = [sys.executable, folder / "program.py"], os.environ | {"PRONK_CACHE": str(cache)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_the_cache_saves_compiling_and_is_never_trusted_blindly(tmp_path):
    def run(cache=tmp_path / "cache"):
        return start(tmp_path, cache).communicate()[0]

    (tmp_path / "program.py").write_text(PROGRAM)
    racers = [start(tmp_path, tmp_path / "cache") for _ in range(3)]
    assert all(racer.communicate()[0].endswith("7") for racer in racers)
    assert run() == "7"

    for damage in (lambda data: data[:-9], lambda data: data[:99] + bytes(len(data) - 99)):
        for file in (tmp_path / "cache" / "kernels").iterdir():
            file.write_bytes(damage(file.read_bytes()))
        assert run() == "traced 7"

    (tmp_path / "program.py").write_text(PROGRAM.replace("+ 0", "+ 1"))
    assert run() == "traced 8"
    assert run(cache=tmp_path / "program.py" / "cannot be made") == "traced 8"
