"""What the benchmarks ran on, and the most that it can do."""

import functools
import importlib.metadata
import time
from collections.abc import Callable

import cpuinfo
import torch

from transformer_kernels import diagnostics
from transformer_kernels.backends import cpp

PEERS = ("transformers", "onnxruntime", "ctranslate2", "flash-attn", "liger-kernel")


@functools.cache
def describe_machine(device: torch.device) -> dict[str, str]:
    cpu = cpuinfo.get_cpu_info()
    found = {"date": time.strftime("%Y-%m-%d"), "device": device.type}
    found["processor"] = (
        f"{cpu.get('brand_raw')}, family {cpu.get('family')} model {cpu.get('model')}"
    )
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return (
        found | diagnostics.info() | {peer: installed[peer] for peer in PEERS if peer in installed}
    )


def arithmetic(device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], float]:
    """A call at the peak rate, and its operations: bare FMAs, or a GPU's large product."""
    if device.type == "cuda":
        matrix = torch.randn(4096, 4096, device=device, dtype=dtype)
        return lambda: matrix @ matrix, 2 * 4096**3
    count = torch.zeros((), dtype=torch.int64)
    spin = functools.partial(
        cpp.extension.spin_arithmetic, count, 2_000_000, dtype == torch.bfloat16
    )
    spin()
    return spin, float(count)


def traffic(device: torch.device, size: int) -> tuple[Callable[[], object], float]:
    """A copy that moves `size` bytes, reads and writes together, and so meets the same caches."""
    source, target = torch.rand(2, max(1, size // 8), device=device)
    return lambda: target.copy_(source), 8 * source.numel()
