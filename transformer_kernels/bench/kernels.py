"""The cases of `transformer-kernels bench`: each kernel, at sizes that models have."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from . import attention_cases, row_cases
from .inputs import BF16, F32, main_dtype
from .timing import Record, Timer

_SECONDS_A_CASE = 2.0


def cases(device: torch.device) -> list[Callable[[], Record]]:
    return [partial(_measure, device, heading, case) for heading, case in _cases(device)]


def _measure(device: torch.device, heading: str, case: Callable[[Timer], None]) -> Record:
    torch.manual_seed(0)
    timer = Timer(device, _SECONDS_A_CASE, heading)
    case(timer)
    assert timer.record is not None
    return timer.record


def _cases(device: torch.device) -> Iterator[tuple[str, Callable[[Timer], None]]]:
    short, long, rows = (32, 8, 100, 64), (2, 8, 1024, 64), (3200, 512)
    other = F32 if main_dtype(device) == BF16 else BF16
    for shape, dtype in ((short, main_dtype(device)), (long, main_dtype(device)), (short, other)):
        yield "attention, forward", partial(attention_cases.forward, shape=shape, dtype=dtype)
    for shape in (short, (4, 8, 512, 64)):
        heading = "attention training: causal, padded, dropout"
        yield heading, partial(attention_cases.training, shape=shape)
    yield "attention returning weights", partial(attention_cases.with_weights, shape=short)
    yield "decode attention", partial(attention_cases.decode, shape=(8, 8, 2048, 64))
    heading = "softmax and norms"
    yield heading, partial(row_cases.masked_softmax, shape=rows)
    for op in ("softmax", "layer_norm"):
        for backward in (False, True):
            yield heading, partial(row_cases.plain_op, op=op, shape=rows, backward=backward)
    yield heading, partial(row_cases.add_layer_norm, shape=rows)
    yield heading, partial(row_cases.add_rms_norm, shape=(1024, 2048))
    heading = "rotary and gated activation"
    yield heading, partial(row_cases.rotary, shape=(1024, 2048))
    yield heading, partial(row_cases.gated_activation, activation="silu", shape=(512, 5632))
    heading = "projection + smoothed cross entropy"
    yield heading, partial(row_cases.fused_loss, rows=2432, width=128, classes=8500)
