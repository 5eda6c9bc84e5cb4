"""Memory layouts: what the kernels read, and what they write into."""

import torch
from torch import Tensor


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def unit_stride(tensor: Tensor) -> Tensor:
    """`tensor` with a dense last dimension. If that takes a copy, expanded dimensions stay so."""
    return tensor if tensor.stride()[-1] == 1 else copy(tensor)


def copy(tensor: Tensor) -> Tensor:
    """With a dense last dimension. The other expanded dimensions stay so, and take no memory."""
    if 0 not in tensor.stride():
        return tensor.clone(memory_format=torch.contiguous_format)
    distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride()[:-1])
    return tensor[distinct].clone(memory_format=torch.contiguous_format).expand(tensor.shape)


def empty(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor of the same shape."""
    if (dtype is None or dtype == like.dtype) and type(like) is Tensor and like.is_contiguous():
        return torch.empty_like(like)  # keywords cost a quarter of the call
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def empty_heads(like: Tensor, dim: int) -> Tensor:
    """(batch, heads, length, dim), laid out as `like` is, so that merging the heads is a view."""
    batch, heads, length, _ = like.shape
    by_batch, by_head, by_token, _ = like.stride()
    if by_head >= by_token:
        return like.new_empty(batch, heads, length, dim)
    if batch != 1 and 0 < by_batch < by_token:
        strides = (heads * dim, dim, batch * heads * dim, 1)
    else:
        strides = (length * heads * dim, dim, heads * dim, 1)
    return like.new_empty_strided((batch, heads, length, dim), strides)
