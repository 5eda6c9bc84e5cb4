"""Shapes drawn from --seed, so that nothing is fast only where it was tuned."""

import random

import pytest

from . import bench_attention, bench_rows
from .harness.cases import main_dtype, sizes
from .harness.comparison import Comparison


@pytest.fixture
def draw(request: pytest.FixtureRequest) -> random.Random:
    return random.Random(f"{request.config.getoption('--seed')} {request.node.name}")


def attention_shape(draw: random.Random) -> bench_attention.Shape:
    length = int(2 ** draw.uniform(4.5, 9.5)) | 1
    return draw.choice([1, 1, 3, 7]), draw.randint(1, 12), length, draw.randrange(16, 257, 4)


def row_shape(draw: random.Random) -> bench_rows.Shape:
    width = int(2 ** draw.uniform(6, 13)) | 1
    return 32 * max(1, int(2 ** draw.uniform(13, 17)) // width), width


@sizes("index", [0], [1, 2])
def bench_drawn_attention(compare: Comparison, draw: random.Random, index: int) -> None:
    bench_attention.forward(
        compare, "drawn: attention, forward", attention_shape(draw), main_dtype(compare.device)
    )


@sizes("index", [], [0, 1])
def bench_drawn_attention_training(compare: Comparison, draw: random.Random, index: int) -> None:
    bench_attention.training(compare, "drawn: attention training", attention_shape(draw))


@sizes("op", ["masked_softmax"], ["add_layer_norm", "layer_norm"])
def bench_drawn_rows(compare: Comparison, draw: random.Random, op: str) -> None:
    if op == "layer_norm":
        bench_rows.plain_op(compare, "drawn: row kernels", op, row_shape(draw), backward=True)
    else:
        getattr(bench_rows, op)(compare, "drawn: row kernels", row_shape(draw))
