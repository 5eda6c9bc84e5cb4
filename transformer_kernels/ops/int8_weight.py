"""A weight matrix that is stored in int8, and that a module holds in place of its float one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import int8_packing, kernels, torch_internals
from ..backends.interface import INT8_PANEL
from ..backends.products import product
from ..errors import ArgumentError
from .int8_linear import NO_TRAINING, int8_linear
from .routing import logger

aten = torch.ops.aten


class Int8Weight(Tensor):
    """Has the float weight's shape and dtype, so a module's class and code stay as they are.

    Linear layers run on the int8 kernel. Any other reader gets the values in floating point, and
    any writer but `copy_` is refused.
    """

    codes: Tensor  # as `interface.Kernels.int8_linear` takes them
    scales: Tensor
    inputs: int
    is_transposed: bool  # whether the shape is (inputs, outputs)
    is_slice = False  # which may share a panel with its neighbours, and so cannot be written

    @staticmethod
    def __new__(
        cls: Any, codes: Tensor, scales: Tensor, inputs: int, dtype: Any, is_transposed: bool
    ) -> "Int8Weight":
        shape, strides = (scales.size(0), inputs), (inputs, 1)
        if is_transposed:
            shape, strides = shape[::-1], strides[::-1]
        return torch_internals.wrapper_subclass(
            cls, shape, strides, dtype=dtype, device=codes.device
        )

    def __init__(
        self, codes: Tensor, scales: Tensor, inputs: int, dtype: torch.dtype, is_transposed: bool
    ) -> None:
        self.codes, self.scales = codes, scales
        self.inputs, self.is_transposed = inputs, is_transposed
        sizes = scales.size(0), inputs
        self._shape = torch.Size(sizes[::-1] if is_transposed else sizes)

    @staticmethod
    def of(weight: Tensor, is_transposed: bool = False) -> "Int8Weight":
        matrix = weight.t() if is_transposed else weight
        codes, scales = int8_packing.quantize(matrix)
        return Int8Weight(codes, scales, matrix.size(1), weight.dtype, is_transposed)

    def dequantize(self) -> Tensor:
        matrix = int8_packing.dequantize(self.codes, self.scales, self.inputs).to(self.dtype)
        return matrix.t() if self.is_transposed else matrix

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    # Blocks read these on every call, and torch's own would pass through `__torch_function__`.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shape

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self._shape if dim is None else self._shape[dim]

    def dim(self) -> int:
        return 2

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["codes", "scales"], (self.inputs, self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(parts: Any, facts: Any, size: Any, stride: Any) -> "Int8Weight":
        return Int8Weight(parts["codes"], parts["scales"], *facts)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and is_int8(args[1]):
            return linear(*args)
        if func is Tensor.__setitem__ and type(args[0]) is Int8Weight:
            raise RuntimeError(NO_TRAINING)
        if func is F.multi_head_attention_forward:  # or torch would broadcast the weight
            dense = {id(tensor): tensor.contiguous() for tensor in args[:3]}
            args = (*[dense[id(tensor)] for tensor in args[:3]], *args[3:])
        with torch_internals.subclass_functions_disabled():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        handler = _HANDLERS.get(func)
        result = handler(*args, **kwargs) if handler else func.decompose(*args, **kwargs)
        return _on_floats(func, args, kwargs) if result is NotImplemented else result


def is_int8(weight: Any) -> bool:
    """Whether the kernel can take it as a linear layer's (outputs, inputs) weight."""
    return type(weight) is Int8Weight and not weight.is_transposed


def linear(
    input: Tensor, weight: Any, bias: Tensor | None = None, activation: str = "identity"
) -> Tensor:
    if input.is_nested:
        rows = [linear(each, weight, bias, activation) for each in input.unbind()]
        return torch.nested.as_nested_tensor(rows, layout=input.layout)
    if input.dim() == 0 or input.shape[-1] != weight.inputs:
        raise ArgumentError(
            f"input's last dimension must be weight's, {weight.inputs}, "
            f"but its shape is {tuple(input.shape)}"
        )
    if bias is not None and bias.shape != weight.scales.shape:
        raise ArgumentError(
            f"bias must have shape {tuple(weight.scales.shape)}, not {tuple(bias.shape)}"
        )
    return int8_linear(input, weight.codes, weight.scales, bias, activation)


def project_rows(
    backend: str,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    """`rows @ weight.T + bias`, with no checks or autograd. Only int8 takes an activation."""
    if type(weight) is not Int8Weight:
        return product(backend, rows, weight.t(), bias, out)
    if out is None:
        out = rows.new_empty(rows.shape[0], weight.scales.shape[0])
    bias = None if bias is None else bias.contiguous()
    kernels(backend).int8_linear(
        out, rows.contiguous(), weight.codes, weight.scales, bias, activation
    )
    return out


def _view(weight: Int8Weight, codes: Tensor, scales: Tensor, is_transposed: bool) -> Int8Weight:
    with torch.inference_mode(weight.is_inference()):  # a view shares its base's version counter
        view = Int8Weight(codes, scales, weight.inputs, weight.dtype, is_transposed)
    view.is_slice = weight.is_slice or scales is not weight.scales
    return view


def _alias(weight: Int8Weight) -> Int8Weight:
    return _view(weight, weight.codes, weight.scales, weight.is_transposed)


def _transpose(weight: Int8Weight) -> Int8Weight:
    return _view(weight, weight.codes, weight.scales, not weight.is_transposed)


def _slice(
    weight: Int8Weight, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """Of the outputs, as when a joint projection is split."""
    start, end, _ = slice(start, end).indices(weight.scales.size(0))
    if dim % 2 != weight.is_transposed or step != 1 or start >= end:
        return NotImplemented
    codes = weight.codes[start // INT8_PANEL : -(-end // INT8_PANEL)]
    if skipped := start % INT8_PANEL:
        integers = int8_packing.unpack(codes, skipped + end - start)
        codes = int8_packing.pack(integers[skipped:])
    return _view(weight, codes, weight.scales[start:end], weight.is_transposed)


def _split(weight: Int8Weight, sizes: int | Sequence[int], dim: int = 0) -> Any:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-weight.size(dim) // sizes)
    parts = [_slice(weight, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]
    return NotImplemented if any(part is NotImplemented for part in parts) else parts


def _copy_of(weight: Int8Weight, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    codes, scales = (part.to(device, copy=True) for part in (weight.codes, weight.scales))
    return Int8Weight(codes, scales, weight.inputs, dtype or weight.dtype, weight.is_transposed)


def _copy_into(weight: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(weight, Int8Weight):
        return NotImplemented
    if weight.is_slice:
        raise RuntimeError(NO_TRAINING)
    if not (isinstance(source, Int8Weight) and source.is_transposed == weight.is_transposed):
        source = Int8Weight.of(_floats(source).expand(weight.shape), weight.is_transposed)
    if source.shape != weight.shape:
        raise ArgumentError(f"cannot copy {source} into {weight}")
    weight.codes.copy_(source.codes)
    weight.scales.copy_(source.scales)
    return weight


def _add_product(bias: Any, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    if type(right) is not Int8Weight or type(left) is Int8Weight:
        return NotImplemented
    if not right.is_transposed:
        if torch_internals.is_in_backward():
            raise RuntimeError(NO_TRAINING)
        return NotImplemented
    if beta != 1 or alpha != 1 or (bias is not None and bias.shape != right.scales.shape):
        return NotImplemented
    with torch.no_grad():  # autograd has recorded the call already
        return linear(left, right, bias)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.t.default: _transpose,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.clone.default: _copy_of,
    aten._to_copy.default: _copy_of,
    aten.copy_.default: _copy_into,
    aten.addmm.default: _add_product,
    aten.mm.default: functools.partial(_add_product, None),
}


def _floats(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_floats, value))
    return value.dequantize() if isinstance(value, Int8Weight) else value


def _on_floats(func: Any, args: Any, kwargs: Any) -> Any:
    if torch_internals.writes_to_an_argument(func):
        written = kwargs.get("out", args[0])
        if Int8Weight in map(type, written if isinstance(written, list) else [written]):
            raise RuntimeError(NO_TRAINING)
    _log_once(func)
    return func(*_floats(args), **{name: _floats(value) for name, value in kwargs.items()})


@functools.cache
def _log_once(func: Any) -> None:
    logger.info(f"{func} has no int8 kernel, so each call converts its weight to floating point")
