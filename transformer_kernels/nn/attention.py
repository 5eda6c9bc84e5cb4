"""Multi-head attention."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..backends.torch_internals import children_of, parameters_of
from ..errors import ArgumentError
from ..ops import autocast, branches
from ..ops.blocks import residual_block
from ..ops.branches import AttentionBranch, Visibility
from . import tiny
from .drop_in import is_dense, is_fusable, replaces_base
from .masks import check_dtype, check_padding, kernel_mask, visibility_of

_INPUT_PARAMETERS = ("in_proj_weight", "in_proj_bias")


@replaces_base
class MultiheadAttention(nn.MultiheadAttention):
    """Beyond torch: `is_causal=True` needs no mask, and a query that sees no key attends to 0."""

    _recorded: list[Tensor] | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        is_beyond_torch = self._recorded is not None or (is_causal and attn_mask is None)
        is_unmasked = attn_mask is None and key_padding_mask is None and not is_beyond_torch
        # With weights, torch's own code has second derivatives too.
        is_torchs = is_unmasked and (need_weights or not torch.is_grad_enabled())
        if (is_torchs and tiny.is_tiny(query) and (key is query or tiny.is_tiny(key))) or not (
            is_fusable(query, is_beyond_torch) and is_dense(key) and is_dense(value)
        ):
            options = (need_weights, attn_mask, average_attn_weights, is_causal)
            return nn.MultiheadAttention.forward(
                self, query, key, value, key_padding_mask, *options
            )
        _check(self, query, key, value, key_padding_mask)
        is_batched = query.dim() == 3
        if is_batched and key is value and not (need_weights or has_extra_keys(self)):
            masks = (attn_mask, key_padding_mask, is_causal)
            visibility = visibility_of(self.num_heads, self.batch_first, query, key, *masks)
            branch = attention_branch(self, visibility, None if key is query else key)
            return residual_block(branch, query)[0], None
        heads = project(self, query, key, value)
        if not is_batched:
            heads = [tensor.unsqueeze(0 if self.batch_first else 1) for tensor in heads]
            key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
        out, weights = _attend(self, heads, attn_mask, key_padding_mask, is_causal, need_weights)
        out = project_out(self, out if is_batched else out.squeeze(0 if self.batch_first else 1))
        if weights is None or not need_weights:
            return out, None
        weights = weights.to(autocast.result_dtype("softmax.int", weights, weights.dtype))
        weights = weights.mean(1) if average_attn_weights else weights
        return out, weights if is_batched else weights[0]

    def project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each as (..., heads, head_dim)."""
        return project(self, query, key, value)

    def project_out(self, heads: Tensor) -> Tensor:
        return project_out(self, heads)

    def project_memory(self, memory: Tensor) -> list[Tensor]:
        """Keys and values, for decoding, where the memory is projected once."""
        return _project_part(self, memory, slice(self.embed_dim, None), count=2)


def attention_branch(module: Any, visibility: Visibility, memory: Tensor | None) -> AttentionBranch:
    """Like torch, this reads `out_proj`'s parameters and does not call it."""
    ((weight, bias),) = parameters_of(module, names=_INPUT_PARAMETERS)
    ((out_weight, out_bias),) = parameters_of(children_of(module)["out_proj"])
    heads, rate = module.num_heads, module.dropout if module.training else 0.0
    weights, biases = ([weight], [bias]) if weight is not None else _separate_parameters(module)
    parameters = (*weights, out_weight), (*biases, out_bias)
    return AttentionBranch(
        *parameters, heads, heads, visibility, memory, rate, recorded=module._recorded
    )


def has_extra_keys(module: Any) -> bool:
    return module.add_zero_attn or module.bias_k is not None


def _separate_parameters(module: Any) -> tuple[Any, Any]:
    weights, bias = (
        (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight),
        module.in_proj_bias,
    )
    return weights, [None] * 3 if bias is None else bias.chunk(3)


def project(module: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Each as (..., heads, head_dim). Inputs that are one tensor share one product."""
    ((weight, bias),) = parameters_of(module, names=_INPUT_PARAMETERS)
    weights, biases = ([weight], [bias]) if weight is not None else _separate_parameters(module)
    counts = [module.num_heads] * 3
    return branches.project((query, key, value), weights, biases, counts, module.head_dim)


def _project_part(module: Any, input: Tensor, rows: slice, count: int) -> list[Tensor]:
    ((weight, bias),) = parameters_of(module, names=_INPUT_PARAMETERS)
    parameters = [weight[rows]], [None if bias is None else bias[rows]]
    counts = [module.num_heads] * count
    return branches.project([input] * count, *parameters, counts, module.head_dim)


def project_out(module: Any, heads: Tensor) -> Tensor:
    return ops.linear(heads.flatten(-2), *parameters_of(children_of(module)["out_proj"])[0])


def _check(module: Any, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None) -> None:
    """Torch raises AssertionError for these."""
    rank = query.dim()
    if rank not in (2, 3) or key.dim() != rank or value.dim() != rank:
        raise AssertionError("query, key and value must all have 3 dimensions, or all have 2")
    if query.size(-1) != module.embed_dim:
        raise AssertionError(f"query has width {query.size(-1)}, not {module.embed_dim}")
    if key.shape[:-1] != value.shape[:-1] or (
        module.kdim == module.vdim == module.embed_dim and key.size(-1) != value.size(-1)
    ):
        raise AssertionError(f"key {tuple(key.shape)} and value {tuple(value.shape)} differ")
    batch_dim = 0 if module.batch_first else 1
    if rank == 3 and key.size(batch_dim) != query.size(batch_dim):
        raise ArgumentError("query and key must have the same batch size")
    if padding is not None:
        check_padding(padding, key.shape[:-1] if module.batch_first else key.shape[-2::-1])


def _attend(
    module: Any,
    heads: list[Tensor],
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """From and to the module's own order, such as (batch, length, heads, head_dim)."""
    order = (0, 2, 1, 3) if module.batch_first else (1, 2, 0, 3)
    query, key, value = (tensor.permute(order) for tensor in heads)
    if mask is not None and is_causal and padding is None and not need_weights:
        check_dtype("attn_mask", mask)
        mask = None  # here torch trusts the hint, and elsewhere the mask
    elif mask is not None:
        batch, count, queries, _ = query.shape
        mask, is_causal = kernel_mask(mask, batch, count, queries, key.size(2)), False
    elif is_causal and has_extra_keys(module):
        mask = query.new_ones((query.size(2), key.size(2)), dtype=torch.bool).tril()
        is_causal = False
    if has_extra_keys(module):
        key, value, mask, padding = _with_extra_keys(module, key, value, mask, padding)
    need_weights = need_weights or module._recorded is not None
    result: Any = ops.scaled_dot_product_attention(  # type: ignore[call-overload]
        *(query, key, value, mask, module.dropout if module.training else 0.0, is_causal),
        key_padding_mask=padding,
        need_weights=need_weights,
    )
    out, weights = result if need_weights else (result, None)
    if module._recorded is not None:
        module._recorded.append(result[1].detach())
    return out.permute((0, 2, 1, 3) if module.batch_first else (2, 0, 1, 3)), weights


def _with_extra_keys(
    module: Any, key: Tensor, value: Tensor, mask: Tensor | None, padding: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """`add_bias_kv` and `add_zero_attn` each append a key that nothing hides."""
    if module.bias_k is not None and module.bias_v is not None:
        key, value = (
            torch.cat(
                [t, b.to(t.dtype).view(-1, 1, module.head_dim).expand(t.size(0), -1, -1, -1)], 2
            )
            for t, b in ((key, module.bias_k), (value, module.bias_v))
        )
    if module.add_zero_attn:
        key, value = F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1))
    extra = (0, (module.bias_k is not None) + bool(module.add_zero_attn))
    if mask is not None:
        mask = F.pad(mask, extra, value=not mask.is_floating_point())
    return key, value, mask, None if padding is None else F.pad(padding, extra)


@contextlib.contextmanager
def record_attention(model: nn.Module) -> Iterator[dict[str, list[Tensor]]]:
    """Collect the weights of every accelerated attention in `model` while the block runs.

    Yields a dict from module name to a list with one detached (batch, heads, queries, keys) tensor
    for each call.
    """
    modules: dict[str, Any] = {
        name: m for name, m in model.named_modules() if hasattr(m, "_recorded")
    }
    if not modules:
        raise ArgumentError("model has no accelerated attention; call tk.accelerate(model) first")
    outer = {name: module._recorded for name, module in modules.items()}
    recorded: dict[str, list[Tensor]] = {name: [] for name in modules}
    try:
        for name, module in modules.items():
            module._recorded = recorded[name]
        yield recorded
    finally:
        for name, module in modules.items():
            module._recorded = outer[name]
