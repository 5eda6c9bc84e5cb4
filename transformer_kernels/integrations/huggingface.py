"""Our attention for Hugging Face transformers. Importing this module registers it, as `NAME`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, pytorch_utils
from transformers.masking_utils import sdpa_mask

from .. import ops
from ..errors import ArgumentError
from ..nn.drop_in import is_dense, replaces_base

NAME = "transformer_kernels"


@replaces_base
class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weight is transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight.t(), self.bias) if is_dense(x) else super().forward(x)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Follows their contract for SDPA, and returns weights under `output_attentions` too."""
    for unsupported in ("softcap", "s_aux"):
        if options.get(unsupported) is not None:
            raise ArgumentError(f"{NAME} attention has no {unsupported}; use the eager attention")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask holds its own causality, and a lone query is the newest token.
    is_causal = bool(is_causal and attention_mask is None and query.size(2) > 1)
    mask, padding = attention_mask, None
    if mask is not None and mask.dtype == torch.bool and _is_key_padding(mask):
        padding, mask = ~mask[:, 0, 0].expand(query.size(0), -1), None
    if position_bias is not None and mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, position_bias, -torch.inf)
    elif position_bias is not None:
        mask = position_bias if mask is None else mask + position_bias
    by_default = getattr(getattr(module, "config", None), "output_attentions", False)
    need_weights = bool(options.get("output_attentions", by_default))
    result: Any = ops.scaled_dot_product_attention(  # type: ignore[call-overload]
        *(query, key, value, mask, dropout, is_causal),
        scale=scaling,
        enable_gqa=True,
        key_padding_mask=padding,
        need_weights=need_weights,
    )
    out, weights = result if need_weights else (result, None)
    return out.transpose(1, 2).contiguous(), weights


def _is_key_padding(mask: Tensor) -> bool:
    """Their bidirectional masks are one row a sequence, expanded."""
    return mask.dim() == 4 and all(mask.size(d) == 1 or mask.stride(d) == 0 for d in (1, 2))


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, sdpa_mask)


def switch_attention(root: nn.Module) -> list[str]:
    """Switch each outermost Hugging Face model in `root`, and say what happened to it."""
    if not isinstance(root, PreTrainedModel):
        return [line for child in root.children() for line in switch_attention(child)]
    name = type(root).__name__
    for model in root.modules():
        if isinstance(model, PreTrainedModel) and (reason := _obstacle(model)):
            return [f"left the attention of {name}: {reason}"]
    root.set_attn_implementation(NAME)
    return [f"replaced the attention of {name}"]


def _obstacle(model: Any) -> str | None:
    if getattr(model.config, "attn_logit_softcapping", None) is not None:
        return "it caps its scores"
    if not (model._supports_sdpa and model._can_set_attn_implementation()):
        return f"{type(model).__name__} does not use transformers' attention interface as SDPA does"
    if getattr(model.config, "reorder_and_upcast_attn", False):
        return "it asks for its own reordered attention"
    return None
