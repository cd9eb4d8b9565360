"""Environment variables that hold for a block, so that the host program keeps its own."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

LOOPBACK = "127.0.0.1"
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", "1")}
"""For gpan's own processes. Without it, page faults take nearly half of a step on a large graph."""


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` inside the block, and restore the earlier values after it."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
