"""List the processors and GPUs that pronk can use."""

import argparse

from pronk.cli.tables import print_table, size_text
from pronk.errors import DeviceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> None:
    import llvmlite.binding as llvm

    from pronk.api.placement import GPU_BACK_ENDS, automatic_device, gpus
    from pronk.backends.common.memory import total_memory
    from pronk.jit import current_isa
    from pronk.jit.cores import usable_cores

    processor = f"{llvm.get_host_cpu_name()}, {usable_cores()} cores"
    rows = [("DEVICE", "NAME", "MEMORY", "FEATURES"), ("cpu", processor, size_text(total_memory()), current_isa().name)]
    notes = []
    for back_end in GPU_BACK_ENDS:
        try:
            found = gpus(back_end)
        except DeviceError as error:
            notes.append(str(error))
            continue
        notes += [f"{back_end} found no GPU"] * (not found)
        for gpu in found:
            memory = size_text(gpu.memory_bytes) if gpu.memory_bytes else "unknown"
            rows.append(
                (f"{back_end}:{gpu.index}", gpu.name, memory, ", ".join(("software",) * gpu.is_software + gpu.features))
            )
    print_table(rows)
    print("", f"auto picks {automatic_device()}", *notes, sep="\n")
