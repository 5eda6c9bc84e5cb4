"""Reaches the `F.scaled_dot_product_attention` calls in a module that we did not write.

The module's own `forward` runs, under a torch function mode that answers that one function. So the
model takes the branches that it always took, whatever its options.
"""

import inspect
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..backends.interface import MAX_HEAD_SIZE
from ..backends.torch_internals import is_exporting, is_in_subgraph
from ..errors import ArgumentError
from ..nn.drop_in import is_dense, is_fusable
from ..nn.override import Scope
from ..ops import routing

_SDPA = F.scaled_dot_product_attention
_KEYWORDS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
# The mode and our call cost the host about 90 µs, which an input of fewer elements cannot repay.
_SMALL, _SMALL_ON_A_GPU = 2**14, 2**20


def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    recorded = module.__dict__["_recorded"]
    if recorded is None and not _is_worth_reaching(module, args, kwargs):
        return type(module).forward(module, *args, **kwargs)
    with _Redirect() if recorded is None else _Record(recorded):
        return type(module).forward(module, *args, **kwargs)


def _is_worth_reaching(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """It must not depend on the grad mode, which differs between a checkpoint's two passes."""
    if is_exporting():
        return False
    if torch.compiler.is_dynamo_compiling():
        return not is_in_subgraph()  # there, Dynamo refuses to enter a mode
    input: Any = args[0] if args else next(iter(kwargs.values()), None)
    return not (is_dense(input) and routing.counts_overhead() and _is_too_small(module, input))


def _is_too_small(module: nn.Module, input: Tensor) -> bool:
    if input.is_cpu and module.training:  # torch's fused CPU kernel has no dropout
        return False
    is_decoding = input.dim() == 3 and input.size(1) == 1
    return is_decoding or input.numel() < (_SMALL if input.is_cpu else _SMALL_ON_A_GPU)


class _Redirect(Scope):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if func is _SDPA and all(name in _KEYWORDS for name in kwargs):
            out = _attention(*args, **kwargs)
            if out is not None:
                return out
        return func(*args, **kwargs)


class _Record(Scope):
    """As `_Redirect`, for `record_attention`."""

    def __init__(self, recorded: list[Tensor]) -> None:
        self.recorded = recorded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not _SDPA:
            return func(*args, **kwargs or {})
        out, weights = ops.scaled_dot_product_attention(*args, **kwargs or {}, need_weights=True)
        self.recorded.append(weights.detach())
        return out


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    """None for a call that no kernel of ours serves, which is then torch's to run or refuse."""
    if not is_fusable(query) or routing.tensor_obstacle(query, key, value, attn_mask):
        return None
    if query.dim() < 3 or max(query.size(-1), value.size(-1)) > MAX_HEAD_SIZE:
        return None
    if is_causal and attn_mask is not None:  # torch's kernels disagree on what this means
        return None
    if routing.choose("attention", query) == "torch":
        return None
    if attn_mask is not None and _is_key_padding(attn_mask, query, key):
        options["key_padding_mask"], attn_mask = ~attn_mask[:, 0, 0], None
    try:
        return ops.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    except ArgumentError:
        return None


def _is_key_padding(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    """Whether the mask is one row for each sequence, broadcast or expanded."""
    return (
        mask.dtype == torch.bool
        and mask.dim() == query.dim() == key.dim() == 4
        and mask.size(0) == query.size(0)
        and mask.size(3) == key.size(2)
        and all(
            mask.size(dim) == 1 or (mask.stride(dim) == 0 and mask.size(dim) == query.size(dim) > 0)
            for dim in (1, 2)
        )
    )


def obstacle(module: nn.Module) -> str | None:
    """A checkpoint inside the module would run again in backward, outside the mode."""
    for part in module.modules():
        flags = {name for name, value in vars(part).items() if isinstance(value, bool)}
        if any("checkpoint" in name.lower() for name in names_used(part) - flags):
            return "it may checkpoint a part of itself"
    return None


def names_used(module: nn.Module) -> set[str]:
    """The names in `module`'s `forward`, and in the functions and methods that it leads to.

    This only decides where the mode is worth its cost. A call that it misses runs as stock.
    """
    names: set[str] = set()
    seen, pending = set(), [(inspect.getattr_static(type(module), "forward"), module)]
    while pending:
        function, owner = pending.pop()
        function = getattr(function, "__func__", function)
        if not isinstance(function, FunctionType) or function in seen or _is_library(function):
            continue
        seen.add(function)
        pending.append((getattr(function, "__wrapped__", None), owner))
        used = set(_names_in(function.__code__))
        names |= used
        for target, target_owner in _targets(function, owner, used):
            if isinstance(target, (FunctionType, BuiltinFunctionType)):
                names.add(target.__name__)  # it may have been imported under another
            pending.append((target, target_owner))
    return names


def _is_library(function: FunctionType) -> bool:
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return package in ("torch", "transformer_kernels") or package in sys.stdlib_module_names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _targets(function: FunctionType, owner: Any, names: set[str]) -> Iterator[tuple[Any, Any]]:
    """What each name may stand for, and the object that would be its `self`."""
    scopes = [function.__globals__, *map(vars, type(owner).__mro__)]
    scopes += [vars(found) for name in names if inspect.ismodule(found := scopes[0].get(name))]
    for name in names:
        yield from ((scope[name], owner) for scope in scopes if name in scope)
        if callable(held := getattr(owner, "__dict__", {}).get(name)):
            yield held, owner
            yield inspect.getattr_static(type(held), "__call__", None), held
