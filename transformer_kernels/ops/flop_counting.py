"""Under `FlopCounterMode` the modules run torch's code, so that the count is the stock model's."""

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def is_counting_flops() -> bool:
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    # By name, since importing the counter imports Triton.
    modes = _get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)
