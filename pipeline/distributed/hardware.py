"""What this process may use of its machine, and which GPU it takes."""

import ctypes
import os
import re
from collections.abc import Sequence
from pathlib import Path

from prectr.pipeline.errors import UserError

GPU_GIB = {"t4": 15, "l4": 22, "a100-40": 39, "a100": 79, "h100": 79, "h200": 139}
"""The memory that CUDA can allocate on each kind of GPU, in GiB, rounded down."""
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def job_shape(j: str) -> tuple[int, int, int]:
    """Parse torchx's -j into the fewest nodes, the most nodes, and the ranks on each node."""
    if found := re.fullmatch(r"(?:(?:([1-9]\d*):)?([1-9]\d*)x)?([1-9]\d*)", j.lower()):
        most = int(found[2] or 1)
        if int(found[1] or most) <= most:
            return int(found[1] or most), most, int(found[3])
    raise UserError(f"-j {j} must be NODESxRANKS, such as 2x8, or MIN:MAXxRANKS.")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def usable_memory() -> int:
    """Return the usable bytes. A container sees its host's memory, but is killed at its limit."""
    limits = [path.read_text().strip() for path in map(Path, _MEMORY_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def keep_freed_memory() -> None:
    """Keep glibc from handing a step's activations back, only to fault them in at the next."""
    trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 1 << 30)
    mallopt(mmap_threshold, 1 << 25)  # This is the largest threshold that glibc accepts.


def peak_memory(pid: int | str = "self") -> int:
    """Return a process's peak resident bytes. getrusage would count those of its parent too."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) << 10 if found else 0


def assign_gpus(hosts: Sequence[str], visible: Sequence[Sequence[str]]) -> list[str]:
    """Choose each rank's device, from the UUIDs of the GPUs that it sees.

    LOCAL_RANK does not serve: two nodes of a job may be one host, and then both have a rank 0.
    """
    if not any(visible):
        return ["cpu"] * len(hosts)
    taken: set[tuple[str, str]] = set()
    devices: list[str] = []
    for host, gpus in zip(hosts, visible, strict=True):
        index = next((i for i, gpu in enumerate(gpus) if (host, gpu) not in taken), None)
        if index is None:
            raise UserError(
                f"Rank {len(devices)} on {host} has no GPU of its own: it sees {len(gpus)}, and"
                " other ranks use them. Start at most one rank for each GPU."
            )
        taken.add((host, gpus[index]))
        devices.append(f"cuda:{index}")
    return devices
