"""A wrong argument is named, and never reaches a kernel."""

import contextlib
import logging
import math
import subprocess
import sys

import pytest
import torch

import transformer_kernels as tk

X, Q = torch.randn(4, 8), torch.randn(2, 2, 4, 8)
OFFSETS, LABELS = torch.tensor([0, 1, 2]), torch.tensor([0, 1, 2, 3])


def rotary(**arguments):
    return torch.cat(tk.rotary(**arguments), 1)


VALID = {
    tk.softmax: {"input": X, "dim": -1, "dtype": torch.float32, "mask": X > 0, "scale": 2.0},
    tk.layer_norm: {
        "input": X,
        "normalized_shape": (8,),
        "weight": X[0],
        "bias": X[1],
        "eps": 1e-5,
    },
    tk.rms_norm: {"input": X, "normalized_shape": (8,), "weight": X[0], "eps": 1e-5},
    tk.add_layer_norm: {"input": X, "residual": X, "weight": X[0], "bias": X[1], "dropout_p": 0.1},
    tk.add_rms_norm: {"input": X, "residual": X, "weight": X[0], "eps": 1e-5, "dropout_p": 0.1},
    tk.gated_activation: {"gate": X, "up": X, "activation": "gelu"},
    rotary: {"query": Q, "key": Q, "cos": Q[:, 0], "sin": Q[:, 0]},
    tk.linear: {"input": X, "weight": X, "bias": X[:, 0], "activation": "relu", "dropout_p": 0.1},
    tk.scaled_dot_product_attention: {
        **dict.fromkeys(("query", "key", "value"), Q),
        **{"attn_mask": X[:, :4], "dropout_p": 0.1, "scale": 1.0, "window": (1, 1)},
        "key_padding_mask": X[:2, :4] > 0,
    },
    tk.varlen_attention: {
        **dict.fromkeys(("query", "key", "value"), Q[0]),
        **{"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS, "max_seqlen_q": 1, "max_seqlen_k": 1},
    },
    tk.decode_attention: {
        **dict.fromkeys(("query", "key", "value"), Q[:, :, 0]),
        **{
            "key_cache": Q.clone(),
            "value_cache": Q.clone(),
            "lengths": OFFSETS[:2],
            "cache_index": OFFSETS[:2],
        },
    },
    tk.cross_entropy: {
        "input": X,
        "target": LABELS,
        "weight": X[0],
        "reduction": "sum",
        "label_smoothing": 0.1,
    },
    tk.linear_cross_entropy: {
        "input": X,
        "linear_weight": X,
        "target": LABELS,
        "linear_bias": X[:, 0],
        "ignore_index": 1,
    },
}
ARGUMENTS = [pytest.param(f, name, id=f"{f.__name__}-{name}") for f in VALID for name in VALID[f]]
ERRORS = (TypeError, ValueError, IndexError)


def wrong_values(function, name):
    value = VALID[function][name]
    yield "text"
    if name in ("dropout_p", "label_smoothing"):
        yield from (-0.1, 1.5, math.nan)
    if isinstance(value, torch.Tensor) and name != next(iter(VALID[function])):
        yield from (
            value.to("meta"),
            value.to(torch.complex64),
            value.new_zeros([n + 1 for n in value.shape]),
        )


@pytest.mark.parametrize(("function", "name"), ARGUMENTS)
@pytest.mark.parametrize("route", ["default", "cpp"])
def test_the_error_names_the_argument(function, name, route):
    with tk.use_backend(route) if route == "cpp" else contextlib.nullcontext():
        function(**VALID[function])
        for value in wrong_values(function, name):
            with pytest.raises(ERRORS, match=name):
                function(**VALID[function] | {name: value})


def odd_values(value):
    yield from (None, -1, 0, 2**70, -math.inf, math.nan, (), (2**40, -7), [1.5], torch.tensor(1))
    if not isinstance(value, torch.Tensor):
        return
    yield from (value[:0], value[..., :0], value[None], value[0], value.flip(0), value.to_sparse())
    yield from (
        value.to(dtype)
        for dtype in (torch.float64, torch.float16, torch.bool, torch.uint8, torch.int32)
    )
    yield from (
        value.to(torch.float8_e5m2),
        value[..., :1].expand(value.shape),
        torch._neg_view(value),
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("function", "name"), ARGUMENTS)
def test_anything_gives_an_exception_or_the_torch_back_ends_result(function, name):
    for value in odd_values(VALID[function][name]):
        found = []
        with contextlib.suppress(*ERRORS, RuntimeError, OverflowError):
            for backend in ("cpp", "torch"):
                torch.manual_seed(0)
                with tk.use_backend(backend):
                    found.append(function(**VALID[function] | {name: value}))
        if len(found) == 2 and found[1].isfinite().all():
            torch.testing.assert_close(*found, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("row", [0, 1])
def test_a_freed_storage_is_refused(row):
    freed = torch.ones(2, 8)[row]
    freed.untyped_storage().resize_(0)
    with tk.use_backend("cpp"), pytest.raises(ValueError, match="freed"):
        tk.layer_norm(X, 8, freed)


def test_a_length_past_the_limit_is_refused():
    endless = torch.zeros(8).expand(1, 1, 2**30, 8)
    with pytest.raises(ValueError, match="fewer than 1,073,741,824 tokens"):
        tk.scaled_dot_product_attention(Q[:1, :1], endless, endless)


def test_a_pinned_back_end_gives_its_reason():
    wide = torch.randn(1, 1, 2, 320)
    with tk.use_backend("cpp"):
        with pytest.raises(tk.BackendError, match="float64"):
            tk.softmax(X.double())
        with pytest.raises(tk.BackendError, match="head sizes from 1 to 256"):
            tk.scaled_dot_product_attention(wide, wide, wide)
    with pytest.raises(ValueError, match="name"), tk.use_backend("cuda"):
        pass


def test_the_logger_says_which_back_end_runs(caplog):
    tk.ops.routing.forget()
    with caplog.at_level(logging.INFO, "transformer_kernels"):
        tk.softmax(X.double(), scale=2.0)
    assert (
        "softmax on cpu runs on the torch back end: the kernels do not take torch.float64"
        in caplog.text
    )


def test_without_the_extension_or_triton_it_works_and_warns_once():
    program = """
import sys
sys.modules["transformer_kernels._C"] = sys.modules["triton"] = None
import torch, transformer_kernels as tk
assert "torch._dynamo" not in sys.modules
x = torch.randn(1, 2, 300, 300)
torch.testing.assert_close(tk.softmax(x, scale=2.0), (2 * x).softmax(-1))
torch.testing.assert_close(tk.layer_norm(x, 300), torch.layer_norm(x, [300]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the C++ extension could not be loaded") == 1
