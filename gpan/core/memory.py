"""How much memory this process may use, and what becomes of the memory that it frees."""

import ctypes
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_HEAP_BLOCK = 32 << 20
"""glibc maps a larger block by itself."""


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
    """Under glibc, release the heap's free pages."""
    _glibc("malloc_trim", 0)


@contextmanager
def reusing_heap() -> Iterator[None]:
    """Under glibc, keep what is freed inside the block. Else each training step faults the same pages in."""
    _glibc("mallopt", M_MMAP_THRESHOLD, LARGEST_HEAP_BLOCK)
    _glibc("mallopt", M_TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        _glibc("mallopt", M_TRIM_THRESHOLD, 2 * LARGEST_HEAP_BLOCK)  # where glibc's own rule ends up


def _glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux" and (found := getattr(ctypes.CDLL(None), function, None)):
        found(*arguments)
