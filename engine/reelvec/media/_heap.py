"""Give freed memory back to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps the room of freed frames, and the small blocks between them bar its reuse."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
