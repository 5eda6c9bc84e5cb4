"""The row kernels: softmax, the norms and the losses. Shapes are (rows, width)."""

from transformer_kernels.bench import row_cases as cases
from transformer_kernels.bench.row_cases import Shape

from .harness.cases import heading, sizes
from .harness.comparison import Comparison


@heading("scaled, masked softmax")
@sizes("shape", [(3200, 512)], [(25_600, 100), (1024, 4096)])
def bench_masked_softmax(compare: Comparison, shape: Shape) -> None:
    cases.masked_softmax(compare, shape)


@heading("plain softmax and layer norm")
@sizes(
    "op, shape, backward",
    [(op, (3200, 512), backward) for op in ("softmax", "layer_norm") for backward in (False, True)],
    [
        (op, shape, backward)
        for op in ("softmax", "layer_norm")
        for shape in ((12_800, 128), (256, 65_536))
        for backward in (False, True)
    ],
)
def bench_plain(compare: Comparison, op: str, shape: Shape, backward: bool) -> None:
    cases.plain_op(compare, op, shape, backward)


@heading("dropout + residual + layer norm")
@sizes("shape", [(3200, 512)], [(2432, 128), (1024, 4096)])
def bench_add_layer_norm(compare: Comparison, shape: Shape) -> None:
    cases.add_layer_norm(compare, shape)


@heading("projection + smoothed cross entropy")
@sizes("rows, width, classes", [(2432, 128, 8500)], [(2048, 512, 10_000), (1024, 256, 50_000)])
def bench_fused_loss(compare: Comparison, rows: int, width: int, classes: int) -> None:
    cases.fused_loss(compare, rows, width, classes)
