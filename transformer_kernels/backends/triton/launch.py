"""The one way in which kernels are launched. Nothing here or in a launcher waits for the GPU."""

from typing import Any

import torch
from torch import Tensor

# `tl.device_assert` needs `debug`, which would also trap the dropout hash's wrapping arithmetic.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}


def launch(kernel: Any, programs: int, first: Tensor, *args: Any, **options: Any) -> None:
    """Run on the device of `first`, the kernel's first argument, and on its current stream.

    Grids have one dimension, because the other two stop at 65,535.
    """
    device = first.get_device()
    if device < 0 or device == torch.cuda.current_device():
        kernel.run(first, *args, grid=(programs,), warmup=False, **options)
    else:
        with torch.cuda.device(device):
            launch(kernel, programs, first, *args, **options)


# Triton's own versions of these two are JIT functions, which take microseconds to call.
def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def broadcast_strides(tensor: Tensor | None) -> tuple[int, ...] | None:
    """Of all dimensions but the last, and zero where the size is 1."""
    if tensor is None:
        return None
    pairs = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return tuple(0 if size == 1 else stride for size, stride in pairs)


def dot_precision(dtype: torch.dtype) -> str:
    """Three TF32 products keep float32's accuracy on tensor cores; one is used only if allowed."""
    if dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "tf32x3"
