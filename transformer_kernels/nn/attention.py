"""Multi-head attention, on padded batches and on packed ones."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..errors import ArgumentError
from ..ops import autocast
from .drop_in import is_dense, is_fusable, replaces_base
from .packing import Packing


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
        if not (is_fusable(query, is_beyond_torch) and is_dense(key) and is_dense(value)):
            options = (need_weights, attn_mask, average_attn_weights, is_causal)
            return nn.MultiheadAttention.forward(
                self, query, key, value, key_padding_mask, *options
            )
        _check(self, query, key, value, key_padding_mask)
        heads = project(self, query, key, value)
        is_batched = query.dim() == 3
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

    def project_query(self, query: Tensor) -> Tensor:
        """For decoding, where the memory is projected once and the query at each step."""
        return _project_part(self, query, slice(self.embed_dim), count=1)[0]

    def project_memory(self, memory: Tensor) -> list[Tensor]:
        return _project_part(self, memory, slice(self.embed_dim, None), count=2)


def attend_packed(
    module: Any,
    query: Tensor,
    query_packing: Packing,
    memory: Tensor,
    memory_packing: Packing,
    attn_mask: Tensor | None,
    is_causal: bool,
) -> Tensor:
    """Attention from (tokens, width) to the packed `memory`, which may be `query` itmodule."""
    heads = project(module, query, memory, memory)
    needs_positions = (
        attn_mask is not None
        or memory_packing.masks_keys
        or (is_causal and memory_packing is not query_packing)
        or module._recorded is not None
        or module.bias_k is not None
        or module.add_zero_attn
    )
    if needs_positions:
        padded = [query_packing.unpack(heads[0]), *map(memory_packing.unpack, heads[1:])]
        out, _ = _attend(module, padded, attn_mask, memory_packing.padding, is_causal, False)
        return project_out(module, query_packing.pack(out))
    out = ops.varlen_attention(
        heads[0],
        heads[1],
        heads[2],
        query_packing.offsets,
        memory_packing.offsets,
        query_packing.length,
        memory_packing.length,
        module.dropout if module.training else 0.0,
        is_causal,
    )
    return project_out(module, out)


def project(module: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Each as (..., heads, head_dim). Inputs that are one tensor share one product."""
    weight, bias = module.in_proj_weight, module.in_proj_bias
    if weight is not None and query is key and key is value:
        return _heads(module, query, weight, bias, count=3)
    if weight is not None and key is value:
        inputs, counts = [query, key], [1, 2]
    else:
        inputs, counts = [query, key, value], [1, 1, 1]
    # Split, not sliced: each slice's gradient would be a whole matrix.
    sizes = [count * module.embed_dim for count in counts]
    separate = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
    weights = separate if weight is None else weight.split_with_sizes(sizes)
    biases = [None] * len(sizes) if bias is None else bias.split_with_sizes(sizes)
    parts = zip(inputs, weights, biases, counts, strict=True)
    return [heads for part in parts for heads in _heads(module, *part)]


def _project_part(module: Any, input: Tensor, rows: slice, count: int) -> list[Tensor]:
    bias = module.in_proj_bias
    return _heads(
        module, input, module.in_proj_weight[rows], None if bias is None else bias[rows], count
    )


def _heads(
    module: Any, input: Tensor, weight: Tensor, bias: Tensor | None, count: int
) -> list[Tensor]:
    if bias is not None and bias.dtype != weight.dtype:
        bias = bias.to(weight.dtype)  # torch takes this one in any dtype
    projected, leading = ops.linear(input, weight, bias), input.shape[:-1]
    if count == 1:
        return [projected.view(*leading, module.num_heads, module.head_dim)]
    return list(projected.view(*leading, count, module.num_heads, module.head_dim).unbind(-3))


def project_out(module: Any, heads: Tensor) -> Tensor:
    """Like torch, this reads `out_proj`'s parameters and does not call it."""
    return ops.linear(heads.flatten(-2), module.out_proj.weight, module.out_proj.bias)


def _check(module: Any, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None) -> None:
    """Torch raises AssertionError for these."""
    rank = query.dim()
    if rank not in (2, 3) or key.dim() != rank or value.dim() != rank:
        raise AssertionError("query, key and value must all have 3 dimensions, or all have 2")
    if query.size(-1) != module.embed_dim:
        raise AssertionError(f"query has width {query.size(-1)}, not {module.embed_dim}")
    if key.shape[:-1] != value.shape[:-1] or (
        module._qkv_same_embed_dim and key.size(-1) != value.size(-1)
    ):
        raise AssertionError(f"key {tuple(key.shape)} and value {tuple(value.shape)} differ")
    batch_dim = 0 if module.batch_first else 1
    if rank == 3 and key.size(batch_dim) != query.size(batch_dim):
        raise ArgumentError("query and key must have the same batch size")
    if padding is not None:
        _check_mask_dtype("key_padding_mask", padding)
        shape = key.shape[:-1] if module.batch_first else key.shape[-2::-1]
        if padding.shape != shape:
            raise AssertionError(
                f"key_padding_mask has shape {tuple(padding.shape)}, not {tuple(shape)}"
            )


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
    has_extra_keys = module.bias_k is not None or module.add_zero_attn
    if mask is not None and is_causal and padding is None and not need_weights:
        _check_mask_dtype("attn_mask", mask)
        mask = None  # here torch trusts the hint, and elsewhere the mask
    elif mask is not None:
        mask, is_causal = _kernel_mask(module, mask, query, key), False
    elif is_causal and has_extra_keys:
        mask = query.new_ones((query.size(2), key.size(2)), dtype=torch.bool).tril()
        is_causal = False
    if has_extra_keys:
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


def _kernel_mask(module: Any, mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """True hides in a module's mask, and keeps in the function's."""
    _check_mask_dtype("attn_mask", mask)
    if mask.dim() not in (2, 3):
        raise AssertionError(f"attn_mask must have 2 or 3 dimensions, not {mask.dim()}")
    batch, heads, queries, _ = query.shape
    shape = (batch * heads, queries, key.size(2))[-mask.dim() :]
    if mask.shape != shape:
        raise ArgumentError(f"attn_mask has shape {tuple(mask.shape)}, not {shape}")
    mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, heads))
    return mask if mask.is_floating_point() else ~mask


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


def _check_mask_dtype(name: str, mask: Tensor) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise AssertionError(f"{name} must be bool or floating point, not {mask.dtype}")


@contextlib.contextmanager
def record_attention(model: nn.Module) -> Iterator[dict[str, list[Tensor]]]:
    """Collect the weights of every fused `MultiheadAttention` in `model` while the block runs.

    Yields a dict from module name to a list with one detached (batch, heads, queries, keys) tensor
    for each call.
    """
    modules: dict[str, Any] = {
        name: m for name, m in model.named_modules() if hasattr(m, "_recorded")
    }
    if not modules:
        raise ArgumentError(
            "model has no fused MultiheadAttention; call tk.accelerate(model) first"
        )
    outer = {name: module._recorded for name, module in modules.items()}
    recorded: dict[str, list[Tensor]] = {name: [] for name in modules}
    try:
        for name, module in modules.items():
            module._recorded = recorded[name]
        yield recorded
    finally:
        for name, module in modules.items():
            module._recorded = outer[name]
