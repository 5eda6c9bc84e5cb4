"""What is installed, and whether every kernel gives the reference's results on this machine."""

import functools
import importlib.metadata
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import __version__, backends, ops, reference
from .backends import tables
from .backends.interface import INT8_GROUP
from .ops.int8_weight import Int8Weight
from .ops.routing import KERNEL_DTYPES, default_backend
from .reference.arrays import Array

_DROPOUT = 0.1
# Of the largest value, in roundings: right kernels stay under 6, and a fault gives hundreds.
_ALLOWED_ROUNDINGS = {torch.float32: 32, torch.bfloat16: 4, torch.float16: 4}


def devices() -> list[torch.device]:
    return [
        torch.device("cpu"),
        *(torch.device("cuda", i) for i in range(torch.cuda.device_count())),
    ]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def describe_table(device: torch.device) -> str:
    table = tables.table_for(-1 if device.type == "cpu" else device.index)
    if not (table.tiles or table.wins):
        return f"{table.origin}; `transformer-kernels tune` measures it"
    wins = sum(sizes is not None for sizes in table.wins.values())
    tiles = f"{len(table.tiles)} choices of tiles; " * bool(table.tiles)
    return f"{table.origin}: {tiles}ours wins in {wins} of {len(table.wins)} kinds of call"


def info() -> dict[str, str]:
    found = {"transformer_kernels": __version__, "python": platform.python_version()}
    found |= {package: _version(package) for package in ("torch", "triton", "numpy")}
    found |= {"machine": platform.machine(), "threads": str(torch.get_num_threads())}
    if reason := backends.why_not_installed("cpp"):
        found["extension"] = reason
    else:
        cpp = backends.load("cpp")
        reason = cpp.why_built_without_cuda()
        cuda = f"without CUDA, since {reason}" if reason else "with CUDA"
        found["extension"] = f"running {cpp.extension.instruction_set()}; built {cuda}"
    for device in devices():
        found[str(device)] = "{} back end: {}".format(*default_backend("attention", device))
        found[f"{device} tuning"] = describe_table(device)
        if device.type == "cuda":
            found[f"{device} decode"] = "{} back end: {}".format(
                *default_backend("decode_attention", device)
            )
            found[f"{device} name"] = torch.cuda.get_device_name(device)
    return found


class Result(NamedTuple):
    op: str
    dtype: torch.dtype
    backend: str
    roundings: float  # the worst error of an output or gradient
    failure: str | None


# A case takes a maker of random tensors and dropout's seed. It gives the inputs, our function of
# them, and the reference: a function from (upstream gradient, *inputs) to the output and gradients.
Case = tuple[Sequence[Tensor], Callable[..., Tensor], Callable[..., Sequence[Array]]]
Random = Callable[..., Tensor]


def _array(tensor: Tensor) -> Array:
    return tensor.detach().double().cpu().numpy()


def _softmax(random: Random, seed: int) -> Case:
    mask = random(33, 200) > -0.5

    def exact(upstream: Array, x: Array) -> Sequence[Array]:
        out = reference.softmax(x, mask.cpu().numpy(), 0.5)
        return out, reference.softmax_backward(upstream, out) * 0.5

    return [random(4, 33, 200)], lambda x: ops.softmax(x, mask=mask, scale=0.5), exact


def _layer_norm(random: Random, seed: int) -> Case:
    factors = reference.dropout_factors(seed, _DROPOUT, (70, 768))

    def exact(
        upstream: Array, x: Array, residual: Array, weight: Array, bias: Array
    ) -> Sequence[Array]:
        total = x * factors + residual
        grads = reference.layer_norm_backward(upstream, total, weight)
        return reference.layer_norm(total, weight, bias), grads[0] * factors, *grads

    inputs = [random(70, 768), random(70, 768), random(768), random(768)]
    return inputs, lambda *args: ops.add_layer_norm(*args, dropout_p=_DROPOUT), exact


def _rms_norm(random: Random, seed: int) -> Case:
    def exact(upstream: Array, x: Array, residual: Array, weight: Array) -> Sequence[Array]:
        args = (x + residual, weight)
        grad, grad_weight, _ = reference.layer_norm_backward(upstream, *args, rms=True)
        return reference.layer_norm(*args, rms=True), grad, grad, grad_weight

    inputs = [random(70, 768), random(70, 768), random(768)]
    return inputs, functools.partial(ops.add_rms_norm, eps=1e-5), exact


def _gated_activation(random: Random, seed: int) -> Case:
    def exact(upstream: Array, joint: Array) -> Sequence[Array]:
        gate, up = np.split(joint, 2, -1)
        grads = reference.gated_activation_backward(upstream, gate, up)
        return reference.gated_activation(gate, up), np.concatenate(grads, -1)

    return [random(70, 2 * 688)], lambda joint: ops.gated_activation(*joint.chunk(2, -1)), exact


def _rotary(interleaved: bool, width: int) -> Callable[[Random, int], Case]:
    def case(random: Random, seed: int) -> Case:
        angles = random(2, 43, width)
        cos, sin = angles.cos(), angles.sin()
        options = (_array(cos), _array(sin), interleaved)

        def ours(joint: Tensor) -> Tensor:
            query, key = joint.split([6, 2], 1)
            return torch.cat(ops.rotary(query, key, cos, sin, interleaved=interleaved), 1)

        def exact(upstream: Array, joint: Array) -> Sequence[Array]:
            return reference.rotary(joint, *options), reference.rotary_backward(upstream, *options)

        return [random(2, 43, 8, 64).transpose(1, 2)], ours, exact

    return case


def _linear(activation: str, random: Random, seed: int) -> Case:
    factors = reference.dropout_factors(seed, _DROPOUT, (70, 200))

    def exact(upstream: Array, *args: Any) -> Sequence[Array]:
        options: Any = {"activation": activation}
        out = reference.linear(*args, **options) * factors
        return out, *reference.linear_backward(upstream * factors, *args, **options)

    inputs = [random(70, 64), random(200, 64) / 8, random(200)]
    return inputs, lambda *args: ops.linear(*args, activation=activation, dropout_p=_DROPOUT), exact


def _int8_linear(rows: int, random: Random, seed: int) -> Case:
    def exact_in_int8(count: int) -> Tensor:
        """Whole numbers, each group of which has 127 as the largest of its rotated values."""
        groups = (random(count, 3, INT8_GROUP) + 1.5).round().clamp(0, 3)
        groups[..., 0] += 127 - groups.sum(-1)
        return (groups * random(count, 3, 1).sign()).flatten(1) / 32

    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.linear(x.detach(), Int8Weight.of(weight), bias.detach(), activation="gelu")

    def exact(upstream: Array, x: Array, weight: Array, bias: Array) -> Sequence[Array]:
        return [reference.int8_linear(x, weight, bias, "gelu")]

    return [exact_in_int8(rows), exact_in_int8(150), random(150)], ours, exact


def _attention(length: int) -> Callable[[Random, int], Case]:
    def case(random: Random, seed: int) -> Case:
        padding = random(2, length) > 0.5
        mask = reference.band(length, length, None, 0) & ~padding.cpu().numpy()[:, None, None]
        options = (
            0.125,
            mask,
            reference.attention_dropout_factors(seed, _DROPOUT, (2, 2, length, length)),
        )

        def ours(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return ops.scaled_dot_product_attention(
                query, key, value, None, _DROPOUT, True, key_padding_mask=padding
            )

        def exact(upstream: Array, query: Array, key: Array, value: Array) -> Sequence[Array]:
            grads = reference.attention_backward(upstream, 0.0, query, key, value, *options)
            return reference.attention(query, key, value, *options)[0], *grads[:3]

        return [random(2, 2, length, 64) for _ in range(3)], ours, exact

    return case


def _attention_options(random: Random, seed: int) -> Case:
    slopes, sinks = random(2).abs() / 8, random(2)
    bias = reference.alibi(slopes.double().cpu().numpy(), 150, 150)
    options = (0.125, bias, None, 2.0, sinks.double().cpu().numpy())

    def ours(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return ops.scaled_dot_product_attention(
            query, key, value, softcap=2.0, alibi_slopes=slopes, sinks=sinks
        )

    def exact(upstream: Array, query: Array, key: Array, value: Array) -> Sequence[Array]:
        grads = reference.attention_backward(upstream, 0.0, query, key, value, *options)
        return reference.attention(query, key, value, *options)[0], *grads[:3]

    return [random(1, 2, 150, 64) for _ in range(3)], ours, exact


def _cross_entropy(random: Random, seed: int) -> Case:
    target = random(20, 5000).argmax(1)

    def exact(upstream: Array, logits: Array) -> Sequence[Array]:
        args = (logits, target.cpu().numpy(), 1.0, 0.1)
        return reference.cross_entropy(*args), reference.cross_entropy_backward(upstream, *args)

    return (
        [random(20, 5000)],
        lambda x: ops.cross_entropy(x, target, reduction="none", label_smoothing=0.1),
        exact,
    )


def _decode_attention(random: Random, seed: int) -> Case:
    inputs = [random(2, 4, 64), random(2, 2, 600, 64), random(2, 2, 600, 64)]
    lengths = torch.tensor([600, 77], device=inputs[0].device)

    def ours(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return ops.decode_attention(query.detach(), keys.detach(), values.detach(), lengths)

    def exact(upstream: Array, query: Array, keys: Array, values: Array) -> Sequence[Array]:
        return [reference.decode_attention(query, keys, values, lengths.cpu().numpy(), 0.125)]

    return inputs, ours, exact


_CASES: dict[str, Callable[[Random, int], Case]] = {
    "softmax": _softmax,
    "add_layer_norm": _layer_norm,
    "add_rms_norm": _rms_norm,
    "linear, GELU": functools.partial(_linear, "gelu"),
    "linear, SiLU": functools.partial(_linear, "silu"),
    "linear in int8, one row": functools.partial(_int8_linear, 1),
    "linear in int8, many rows": functools.partial(_int8_linear, 150),
    "gated_activation": _gated_activation,
    "rotary": _rotary(False, 64),
    "rotary, interleaved and partial": _rotary(True, 32),
    "attention, short": _attention(43),
    "attention, long": _attention(300),
    "attention, soft cap, ALiBi and sinks": _attention_options,
    "cross_entropy": _cross_entropy,
    "decode_attention": _decode_attention,
}


def _roundings(
    make: Callable[[Random, int], Case], device: torch.device, dtype: torch.dtype
) -> float:
    torch.manual_seed(0)
    seed = int(torch.randint(2**63 - 1, (), device=device))
    inputs, ours, exact = make(lambda *shape: torch.randn(shape, dtype=dtype, device=device), seed)
    torch.manual_seed(0)
    out = ours(*(tensor.requires_grad_() for tensor in inputs))
    upstream = torch.randn_like(out)
    found = [out, *(torch.autograd.grad(out, inputs, upstream) if out.requires_grad else ())]
    pairs = zip(map(_array, found), exact(_array(upstream), *map(_array, inputs)), strict=True)
    return np.max([abs(a - b).max() / abs(b).max() for a, b in pairs]) / torch.finfo(dtype).eps


def check(device: torch.device) -> Iterator[Result]:
    """Runs each kernel that serves `device`, forward and backward, and goes on after a failure."""
    for op, make in _CASES.items():
        backend = default_backend(op, device)[0]
        for dtype in KERNEL_DTYPES:
            try:
                with ops.use_backend(backend):
                    roundings = _roundings(make, device, dtype)
                failure = None if roundings <= _ALLOWED_ROUNDINGS[dtype] else "wrong result"
            except Exception as error:  # anything at all belongs in the report
                roundings, failure = float("nan"), repr(error)[:200]
            yield Result(op, dtype, backend, roundings, failure)
