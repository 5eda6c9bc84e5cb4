"""How much memory a call needs."""

import ctypes
import gc
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch

_CLEAR_REFS = Path("/proc/self/clear_refs")


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def can_measure(device: torch.device) -> bool:
    """Whether `peak_bytes` works there. On a CPU it needs Linux with glibc."""
    if device.type != "cpu":
        return device.type == "cuda"
    return os.access(_CLEAR_REFS, os.W_OK) and hasattr(ctypes.CDLL(None), "malloc_trim")


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that `call` held beyond what was in use before it.

    On a CPU that is resident memory as Linux counts it, so a kernel's own scratch is included.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be reused unseen
    _CLEAR_REFS.write_text("5")  # resets the high-water mark
    before = resident_bytes()
    call()
    return max(0, resident_bytes("VmHWM") - before)
