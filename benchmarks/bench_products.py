"""A float32 linear layer, which on a GPU runs on the tensor cores where that has been measured."""

from functools import partial

import torch.nn.functional as F

import transformer_kernels as tk
from transformer_kernels.bench.inputs import F32
from transformer_kernels.bench.timing import EAGER, OURS, with_backward

from .harness.cases import heading, sizes
from .harness.comparison import Comparison


@heading("float32 linear layer")
@sizes(
    "shape, backward",
    [((512, 768, 3072), False), ((512, 768, 3072), True)],
    [((512, 4096, 4096), False), ((256, 768, 768), True), ((333, 1000, 1111), True)],
)
def bench_linear(compare: Comparison, shape: tuple[int, int, int], backward: bool) -> None:
    """A GPU gets sixteen times the rows."""
    rows, depth, columns = shape[0] * (16 if compare.on_gpu else 1), *shape[1:]
    leaves = [
        compare.randn(*size, dtype=F32, grad=backward)
        for size in ((rows, depth), (columns, depth), (columns,))
    ]
    calls = {OURS: partial(tk.linear, *leaves), EAGER: partial(F.linear, *leaves)}
    if backward:
        calls = {name: with_backward(call, leaves) for name, call in calls.items()}
    # A GPU's limit is measured on torch's own float32 product, which tensor cores can pass.
    flops = 0 if compare.on_gpu else (6 if backward else 2) * rows * depth * columns
    case = f"{rows} x {depth} x {columns}{' + backward' * backward}"
    compare(case, calls, flops=flops)
