"""How many cores and how much memory this process may use, containers included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def cores(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    shares = [float(allowed or 1)]
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            shares.append(quota[0] / quota[1])
    return math.ceil(min(shares))


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory or the container's limit; 8 GiB where the OS does not say."""
    sizes = [8 << 30]
    if hasattr(os, "sysconf"):
        sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        sizes += _numbers(group, "memory.max", "memory.limit_in_bytes")
    return min(sizes)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The process's cgroups (v1 or v2) and their ancestors, whose limits all apply."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (mount / controllers / each for each in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in these files. "max" and -1, which mean no limit, are left out."""
    words = (word for name in names for word in _read(group / name).split())
    return [int(word) for word in words if word.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
