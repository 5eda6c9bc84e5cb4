"""Back ends. `cpp` and `triton` implement `interface.Kernels`; `torch` is composed of operators."""

import functools
import importlib
import os
import shutil
import threading
from types import ModuleType

from torch import cuda, device, version

from .interface import Kernels

NAMES = ("triton", "cpp", "torch")
_OLDEST_GPU = (8, 0)


class _Thread(threading.local):
    """What one thread has asked of its calls."""

    def __init__(self) -> None:
        self.pin: str | None = None  # by `use_backend`
        self.pin_checkpoint: object = None  # the one within which it was pinned
        self.is_capturing = False


thread = _Thread()


@functools.cache
def load(name: str) -> ModuleType:
    """On first use: Triton alone takes longer to import than the rest of the package."""
    return importlib.import_module(f"{__name__}.{name}")


def kernels(name: str) -> Kernels:
    return load(name)  # type: ignore[return-value]


def why_not_installed(name: str, where: device | None = None) -> str | None:
    try:
        load(name)
    except ImportError as error:
        missing = "Triton" if name == "triton" else "the C++ extension"
        return f"{missing} could not be loaded ({error})"
    needs_launcher = name == "triton" and where is not None and where.type == "cuda"
    return _why_triton_cannot_launch() if needs_launcher else None


@functools.cache
def _why_triton_cannot_launch() -> str | None:
    """Triton compiles its launchers on first use, against Python's headers and CUDA's driver."""
    triton = importlib.import_module("triton")
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    # The driver's module may come from Triton's cache, so it does not show that a compiler exists.
    if not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        return "Triton found no C compiler for its launcher"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # an assertion, a failed compiler, or a failed import
        return f"Triton could not build its launcher ({error})"
    return None


def why_not_on(name: str, op: str, where: device) -> str | None:
    """Why the named kernels do not serve `op` there, or None if they do once installed."""
    if where.type == "cpu":
        runs = name == "cpp" or os.environ.get("TRITON_INTERPRET") == "1"
        return None if runs else "CPU tensors need TRITON_INTERPRET=1"
    if where.type != "cuda" or version.hip:
        return "the kernels run on CPUs and NVIDIA GPUs"
    if name == "triton":
        is_new = cuda.get_device_capability(where) >= _OLDEST_GPU
        return None if is_new else "the kernels need compute capability 8.0 or later"
    if op != "decode_attention":
        return "the extension's only CUDA kernel is decode_attention"
    if reason := why_not_installed(name):
        return reason
    return load(name).why_no_cuda_decode(where.index)
