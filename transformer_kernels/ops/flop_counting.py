"""Under `FlopCounterMode` ops and modules run torch's code, which is all that it can count."""

import torch

from ..backends.torch_internals import dispatch_mode_count, dispatch_modes


def is_counting_flops() -> bool:
    if torch.compiler.is_dynamo_compiling() or not dispatch_mode_count():
        return False
    # By name, since importing the counter imports Triton.
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in dispatch_modes())
