"""How many threads are worth running."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def usable_cores() -> int:
    """The physical cores that this process may use, within its affinity and its container's quota."""
    if sys.platform == "linux":
        return linux_cores(os.sched_getaffinity(0), Path("/"))
    import psutil

    return psutil.cpu_count(logical=False) or 1


def linux_cores(allowed: set[int], root: Path) -> int:
    cores = {_read(root / f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") or n for n in allowed}
    return max(1, min([len(cores), *_quotas(root)]))


def control_groups(root: Path) -> list[Path]:
    """This process's control group and all above it; a limit on any of them applies."""
    lines = _read(root / "proc/self/cgroup").splitlines()
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    return [root / "sys/fs/cgroup" / group for group in (own, *own.parents)]


def _quotas(root: Path) -> list[int]:
    limits = [_read(group / "cpu.max").split() for group in control_groups(root)]
    limits.append([_read(root / f"sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])
    return [int(limit[0]) // int(limit[1]) for limit in limits if limit and limit[0].isdigit()]


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
