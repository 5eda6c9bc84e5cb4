"""`accelerate`: one line that moves an existing model onto the fused kernels."""

import logging
import sys
from collections import Counter
from typing import TypeVar

from torch import nn

from ..nn import TransformerDecoder, TransformerEncoder
from ..nn.drop_in import REPLACEMENTS, convert
from ..nn.layers import is_transparent

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("transformer_kernels")


def accelerate(model: Model, *, skip_padding: bool = False, verbose: bool = False) -> Model:
    """Switch `model`'s modules to their `tk.nn` subclasses, in place, and return it.

    Only classes change, so parameters, optimizers, tied weights, hooks and checkpoints stay valid.
    Hugging Face models get our attention too. With `skip_padding`, encoder and decoder stacks do no
    work for padded positions, whose outputs become zero.

    What was replaced, and what was left and why, goes to the `transformer_kernels` logger at level
    INFO, and with `verbose` to standard error.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    lines = []
    if "transformers.modeling_utils" in sys.modules:  # otherwise no model can be one of theirs
        from . import huggingface

        lines += huggingface.switch_attention(model)
    replaced = Counter(type(module).__name__ for module in model.modules() if convert(module))
    left = Counter(filter(None, map(_why_left, model.modules())))
    stacks = [m for m in model.modules() if isinstance(m, (TransformerEncoder, TransformerDecoder))]
    if skip_padding:
        for stack in stacks:
            stack.skip_padding = True
    lines += [f"replaced {count} x {name}" for name, count in replaced.items()]
    lines += [f"left {count} x {reason}" for reason, count in left.items()]
    if skip_padding and not stacks:
        lines.append(
            "skip_padding has no effect: it needs a TransformerEncoder or TransformerDecoder"
        )
    elif skip_padding and not all(is_transparent(layer) for s in stacks for layer in s.layers):
        lines.append("padding is zeroed but not skipped in a stack with hooked or custom parts")
    for line in lines or ["found nothing to replace"]:
        logger.info("accelerate: %s", line)
        if verbose:
            print(f"accelerate: {line}", file=sys.stderr)
    return model


def _why_left(module: nn.Module) -> str | None:
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return None  # attention's `out_proj`, which its parent runs
    for base, ours in REPLACEMENTS.items():
        if isinstance(module, base) and not isinstance(module, ours):
            return f"{type(module).__name__}: a subclass of {base.__name__} keeps its own behaviour"
    return None
