"""Hands memory that the process has freed back to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """Release the free pages of glibc's heap, which keeps freed blocks of up to 32 MiB. Elsewhere, nothing."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
