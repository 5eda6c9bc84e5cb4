"""Shapes drawn from --seed, so that nothing is fast only where it was tuned."""

import random

import pytest

from transformer_kernels.bench import attention_cases, row_cases
from transformer_kernels.bench.inputs import main_dtype

from .harness.cases import heading, sizes
from .harness.comparison import Comparison


@pytest.fixture
def draw(request: pytest.FixtureRequest) -> random.Random:
    return random.Random(f"{request.config.getoption('--seed')} {request.node.name}")


def attention_shape(draw: random.Random) -> attention_cases.Shape:
    length = int(2 ** draw.uniform(4.5, 9.5)) | 1
    return draw.choice([1, 1, 3, 7]), draw.randint(1, 12), length, draw.randrange(16, 257, 4)


def row_shape(draw: random.Random) -> row_cases.Shape:
    width = int(2 ** draw.uniform(6, 13)) | 1
    return 32 * max(1, int(2 ** draw.uniform(13, 17)) // width), width


@heading("drawn: attention, forward")
@sizes("index", [0], [1, 2])
def bench_drawn_attention(compare: Comparison, draw: random.Random, index: int) -> None:
    attention_cases.forward(compare, attention_shape(draw), main_dtype(compare.device))


@heading("drawn: attention training")
@sizes("index", [], [0, 1])
def bench_drawn_attention_training(compare: Comparison, draw: random.Random, index: int) -> None:
    attention_cases.training(compare, attention_shape(draw))


@heading("drawn: row kernels")
@sizes("op", ["masked_softmax"], ["add_layer_norm", "layer_norm"])
def bench_drawn_rows(compare: Comparison, draw: random.Random, op: str) -> None:
    if op == "layer_norm":
        row_cases.plain_op(compare, op, row_shape(draw), backward=True)
    else:
        getattr(row_cases, op)(compare, row_shape(draw))
