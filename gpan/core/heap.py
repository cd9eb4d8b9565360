"""Hands memory that the process has freed back to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """Under glibc, release the heap's free pages: it keeps freed blocks of up to 32 MiB."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
