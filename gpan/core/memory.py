"""How much memory this process may use, and handing back what it has freed."""

import ctypes
import os
import resource
import sys
from pathlib import Path


def memory_limit(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """In bytes: the least of the machine's memory, its container's limit, and `ulimit -v`."""
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        resource.getrlimit(resource.RLIMIT_AS)[0],
    ]
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            files = (
                cgroups / controller / str(p).lstrip("/") / name for p in (Path(group), *Path(group).parents)
            )
            texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
            limits += [int(text) for text in texts if text.isdigit()]
    return min(limit for limit in limits if limit > 0)


def trim_heap() -> None:
    """Under glibc, release the heap's free pages: it keeps freed blocks of up to 32 MiB."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
