"""What the assembler made of a kernel, read with the `cuobjdump` that comes with Triton."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton


@dataclass(frozen=True)
class MachineCode:
    registers: int
    spilled_bytes: int
    instructions: list[str]  # their names, with modifiers
    loop: list[str]  # the longest, or all of them if it was unrolled


def read(cubin):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", path]
        text = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([\w.]+)(.*);", text)
    names = {int(at, 16): name for at, name, _ in lines}
    jumps = [(int(rest.split("0x")[-1], 16), int(at, 16)) for at, name, rest in lines if name.startswith("BRA")]
    loop = max((range(to, at + 1) for to, at in jumps if to < at), key=len, default=names)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    return MachineCode(registers, stack, list(names.values()), [names[at] for at in names if at in loop])


def count(names, *starts):
    return sum(name.startswith(starts) for name in names)
