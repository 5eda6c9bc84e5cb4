"""Where the time of one call goes."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import DeviceType

from .timing import Call, Staged

PRODUCTS, PYTHON, OTHER = "matrix products", "Python and the rest", "other operators"
_OUR_PREFIX = "our "
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_linear_pointwise", "our product"}
_MOST_NAMED, _LEAST_SHARE = 6, 0.02
_RUNS, _LONG_SECONDS = 3, 0.3  # of a short call, the least disturbed run counts


def time_shares(call: Staged, device: torch.device, seconds: float) -> dict[str, float]:
    """Shares that add up to 1, the largest first. `seconds` is its least time with no profiler:
    what the operators and kernels do not fill of that is Python's."""
    runs = _RUNS if seconds < _LONG_SECONDS else 1
    times = min((_microseconds(call.stage(), device) for _ in range(runs)), key=Counter.total)
    total = max(times.total(), seconds * 1e6)
    named = times.most_common(_MOST_NAMED)
    shares = {name: time / total for name, time in named if time >= _LEAST_SHARE * total}
    shares[OTHER] = times.total() / total - sum(shares.values())
    shares[PYTHON] = 1 - times.total() / total
    return {name: share for name, share in Counter(shares).most_common() if share > 1e-9}


def _microseconds(call: Call, device: torch.device) -> Counter[str]:
    """By operator or kernel."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints its starts and stops
    on_gpu = device.type == "cuda"
    profiler = torch.autograd.profiler.profile(
        use_device="cuda" if on_gpu else None, use_kineto=True
    )
    with profiler, contextlib.nullcontext() if on_gpu else _naming_our_kernels():
        call()
    times: Counter[str] = Counter()
    for event in profiler.key_averages():
        if on_gpu and event.device_type == DeviceType.CUDA:
            times[_kernel_name(event.key)] += event.self_device_time_total
        elif not on_gpu and event.key.startswith(("aten::", "mkldnn::", _OUR_PREFIX)):
            name = event.key.rpartition("::")[2]
            times[PRODUCTS if name in _PRODUCTS else name] += event.self_cpu_time_total
    return times


def _kernel_name(signature: str) -> str:
    if any(sign in signature for sign in ("gemm", "gemv", "nvjet")):  # cuBLAS's names
        return PRODUCTS
    return signature.removeprefix("void ").split("<")[0].split("(")[0].rpartition("::")[2] or OTHER


@contextlib.contextmanager
def _naming_our_kernels() -> Iterator[None]:
    """The extension does not link torch, so torch's profiler cannot see its calls by itself."""
    running: list[Any] = []

    def watch(frame: Any, event: str, function: Any) -> None:
        if not event.startswith("c_") or function.__module__ != "transformer_kernels._C":
            return
        if event == "c_call":
            name = "decoding step" if function.__name__ == "run" else function.__name__
            running.append(torch.profiler.record_function(_OUR_PREFIX + name))
            running[-1].__enter__()
        else:
            running.pop().__exit__(None, None, None)

    if sys.getprofile() is not None:  # another profiler's, which could not be put back
        yield
        return
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
