"""Argument checks that several ops share. Every error names the argument."""

from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from ..errors import ArgumentError


def tensor(name: str, value: Tensor, like: Tensor | None = None) -> None:
    """`value` is a tensor on the device of `like`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if like is not None and not (value.is_cpu and like.is_cpu) and value.device != like.device:
        raise ArgumentError(f"{name} is on {value.device}, but must be on {like.device}")


def floating(name: str, value: Tensor, like: Tensor | None = None) -> None:
    tensor(name, value, like)
    if not value.dtype.is_floating_point:
        raise ArgumentError(f"{name} must be floating point, not {value.dtype}")


def optional_floating(like: Tensor, **values: Tensor | None) -> None:
    for name, value in values.items():
        if value is not None:
            floating(name, value, like)


def same_dtype(name: str, value: Tensor, like: Tensor) -> None:
    if value.dtype != like.dtype:
        raise ArgumentError(f"{name} has dtype {value.dtype}, but must have {like.dtype}")


def shape(name: str, value: Tensor, expected: Sequence[int]) -> None:
    if value.shape != expected:
        raise wrong_shape(name, value, expected)


def wrong_shape(name: str, value: Tensor, expected: Sequence[int]) -> ArgumentError:
    return ArgumentError(f"{name} has shape {tuple(value.shape)}, but must have {tuple(expected)}")


def dimensions(name: str, value: Tensor, *meanings: str) -> None:
    if value.dim() != len(meanings):
        raise ArgumentError(
            f"{name} must have shape ({', '.join(meanings)}), not {tuple(value.shape)}"
        )


def number(name: str, value: float) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, (Real, Tensor, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if isinstance(value, Tensor) and (value.requires_grad or value.numel() != 1):
        raise TypeError(f"{name} must be one number that needs no gradient")
    return float(value)


def integer(name: str, value: int) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value
    if isinstance(value, Integral) or (
        isinstance(value, Tensor) and value.numel() == 1 and not value.is_floating_point()
    ):
        return int(value)
    raise TypeError(f"{name} must be an integer, not {type(value).__name__}")


def probability(name: str, value: float) -> float:
    if type(value) is not float:
        value = number(name, value)
    if not 0.0 <= value <= 1.0:
        raise ArgumentError(f"{name} must be between 0 and 1, not {value}")
    return value


def indices(name: str, value: Tensor, like: Tensor) -> Tensor:
    """An int32 or int64 tensor, as int32. Huge values stay out of range instead of wrapping."""
    tensor(name, value, like)
    if value.dtype == torch.int64:
        return value.clamp(-1, 2**31 - 2).int()
    if value.dtype != torch.int32:
        raise ArgumentError(f"{name} must be int32 or int64, not {value.dtype}")
    return value


def mask_values(name: str, value: Tensor, like: Tensor) -> Tensor:
    """A bool or float mask, no wider than the scores of `like` are."""
    tensor(name, value, like)
    if value.dtype != torch.bool and not value.dtype.is_floating_point:
        raise ArgumentError(f"{name} must be bool or floating point, not {value.dtype}")
    return value.float() if value.dtype == torch.float64 and like.dtype != torch.float64 else value


def mask(name: str, value: Tensor, scores: Sequence[int], like: Tensor) -> Tensor:
    """A bool or float mask, viewed with as many dimensions as `scores` and the same last size."""
    value = mask_values(name, value, like)
    sizes = broadcasts(name, value, scores)
    if len(sizes) != value.dim() or sizes[-1] != scores[-1]:
        return value.expand(*sizes[:-1], scores[-1])
    return value


def broadcasts(name: str, value: Tensor, target: Sequence[int]) -> tuple[int, ...]:
    """The shape of `value`, with as many dimensions as the `target` that it broadcasts to."""
    missing = len(target) - value.dim()
    sizes = (1,) * missing + tuple(value.shape)
    pairs = zip(sizes, target, strict=False)
    # Dynamo's `in` does not match a fixed size with a symbolic one.
    if missing < 0 or any(size != 1 and size != full for size, full in pairs):
        raise ArgumentError(
            f"{name} has shape {tuple(value.shape)}, which does not broadcast to {tuple(target)}"
        )
    return sizes


def head_groups(name: str, query_heads: int, heads: int) -> None:
    if heads != query_heads and (heads == 0 or query_heads % heads):
        raise ArgumentError(f"{name} has {heads} heads, which do not divide query's {query_heads}")


def smaller(first: int, second: int) -> int:
    """Of two sizes, with no guard. Dynamo traces `min` so, and in torch 2.11 refuses `sym_min`."""
    if torch.compiler.is_dynamo_compiling():
        return min(first, second)
    return torch.sym_min(first, second)
