"""The row kernels of a Llama-like layer, forward and backward. Shapes are (tokens, width)."""

from transformer_kernels.bench import row_cases as cases
from transformer_kernels.bench.row_cases import Shape

from .harness.cases import heading, sizes
from .harness.comparison import Comparison

pytestmark = heading("rotary, gated activation and residual + RMS norm")


@sizes("shape", [(1024, 2048)], [(512, 4096)])
def bench_rotary(compare: Comparison, shape: Shape) -> None:
    cases.rotary(compare, shape)


@sizes("activation, shape", [("silu", (512, 5632))], [("gelu_tanh", (512, 9216))])
def bench_gated_activation(compare: Comparison, activation: str, shape: Shape) -> None:
    cases.gated_activation(compare, activation, shape)


@sizes("shape", [(1024, 2048)], [(3200, 576), (512, 4096)])
def bench_add_rms_norm(compare: Comparison, shape: Shape) -> None:
    cases.add_rms_norm(compare, shape)
