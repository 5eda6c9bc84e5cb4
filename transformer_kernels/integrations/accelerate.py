"""`accelerate`: one line that moves an existing model onto the fused kernels, and `restore`."""

import logging
import sys
import warnings
from collections import Counter
from typing import Any, TypeVar

from torch import nn

from ..nn import override
from ..nn.drop_in import REPLACEMENTS, added_attributes
from ..nn.stacks import Layers
from ..ops import heap_anchor, kept_decoders
from . import embedding, kept_encoders, sdpa

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("transformer_kernels")

_NO_EFFECT = "skip_padding has no effect: "


def accelerate(model: Model, *, skip_padding: bool = False, verbose: bool = False) -> Model:
    """Run `model`'s modules on the fused kernels, in place, and return it.

    Torch's modules get the `forward` of their `tk.nn` subclass, and other modules our attention
    where they call `F.scaled_dot_product_attention`. The layers of known Hugging Face models run as
    fused blocks. Classes, parameters, hooks and configs stay as they are. With `skip_padding`,
    encoder and decoder stacks do no work for padded positions, whose outputs become zero.

    What was replaced, and what was left and why, goes to the `transformer_kernels` logger at level
    INFO, and with `verbose` to standard error.
    """
    for line in accelerate_with_report(model, skip_padding):
        if line.startswith(_NO_EFFECT):
            warnings.warn(line, stacklevel=2)
        logger.info("accelerate: %s", line)
        if verbose:
            print(f"accelerate: {line}", file=sys.stderr)
    return model


def accelerate_with_report(model: nn.Module, skip_padding: bool) -> list[str]:
    """Does `accelerate`'s work, and returns the lines of its report."""
    _check(model)
    outcomes: Counter[tuple[str, str]] = Counter()
    if _has_transformers():
        from . import huggingface

        outcomes.update(huggingface.fuse_stacks(model))
    for install in (_accelerate_module, embedding.install):
        outcomes.update(filter(None, map(install, model.modules())))
    if _has_transformers():
        for module in huggingface.attention_modules(model):
            if not (hasattr(module, "_recorded") or override.obstacle(module)):
                override.annotate(module, _recorded=None)
    if "transformers.modeling_utils" in sys.modules:
        from . import fused_loss, generation

        outcomes.update(filter(None, map(fused_loss.install, model.modules())))
        outcomes.update(filter(None, map(generation.install, model.modules())))
    lines = [f"{verb} {count} x {what}" for (verb, what), count in outcomes.items()]
    lines.sort(key=lambda line: line.startswith("left"))
    if skip_padding and (remark := _skip_padding(model, lines)):
        lines.append(remark)
    return lines or ["found nothing to replace"]


def _skip_padding(model: nn.Module, lines: list[str]) -> str | None:
    """Sets it on each stack. Returns the report's line, if there is one to give."""
    stacks = _stacks(model)
    fused: list[Any] = [module for module in model.modules() if "_fusion" in vars(module)]
    for stack in stacks + fused:
        stack.skip_padding = True
    if not stacks and not any(stack.main_input_name == "input_ids" for stack in fused):
        reasons = [line for line in lines if " x the layers of " in line]
        return _NO_EFFECT + (
            reasons[0]
            if reasons
            else "it needs a TransformerEncoder, a TransformerDecoder or a Hugging Face text model"
        )
    if not all(Layers(stack).is_fused for stack in stacks):
        return "padding is zeroed but not skipped in a stack with hooked or custom parts"
    return None


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return `model`. Modules built from `tk.nn` stay fused."""
    _check(model)
    for stack in _stacks(model):
        stack.skip_padding = False
    for module in model.modules():
        override.remove(module)
        kept_decoders.forget(module)
        kept_encoders.forget(module)
    heap_anchor.release()
    return model


def _check(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _has_transformers() -> bool:
    """Unless the user has imported it, no module can be one of theirs."""
    return "transformers.pytorch_utils" in sys.modules


def _stacks(model: nn.Module) -> list[Any]:
    bases = (nn.TransformerEncoder, nn.TransformerDecoder)
    return [m for m in model.modules() if isinstance(m, bases) and hasattr(m, "skip_padding")]


def _accelerate_module(module: nn.Module) -> tuple[str, str] | None:
    """Returns "replaced" or "left" and the rest of the report's line, if there is one to give."""
    if override.is_installed(module):
        return None
    name = type(module).__name__
    if ours := REPLACEMENTS.get(type(module)):
        if reason := override.obstacle(module):
            return "left", f"{name}: {reason}"
        override.install(module, ours.forward, **added_attributes(ours))
        return "replaced", name
    names = sdpa.names_used(module)
    if implementation := _attention_implementation(module, names):
        if implementation != "sdpa":
            return "left", f'the attention of {name}: it is "{implementation}", not "sdpa"'
        if reason := override.obstacle(module) or sdpa.obstacle(module):
            return "left", f"the attention of {name}: {reason}"
        override.install(module, sdpa.forward, _recorded=None)
        return "replaced", f"the attention of {name}"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return None  # attention's `out_proj`, which its parent runs
    for base, ours in REPLACEMENTS.items():
        if isinstance(module, base) and not isinstance(module, ours):
            return "left", f"{name}: a subclass of {base.__name__} keeps its own behaviour"
    return None


def _attention_implementation(module: nn.Module, names: set[str]) -> str | None:
    if "scaled_dot_product_attention" in names:
        return "sdpa"
    if _has_transformers():
        from . import huggingface

        return huggingface.attention_implementation(module, names)
    return None
