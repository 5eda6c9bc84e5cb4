"""Drop-in means equal: drawn options, masks and layouts against torch's own modules."""

import contextlib
import copy
import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import transformer_kernels as tk
from transformer_kernels.nn.drop_in import REPLACEMENTS

from ..support.backends import operators_run
from .comparison import assert_same, padding, randomized

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::UserWarning")]
many = settings(max_examples=4 * settings().max_examples)


def draw_mask(data, *shape):
    """None, bool or float. The first key stays visible, since torch gives NaN without any."""
    kind = data.draw(st.sampled_from(["none", "bool", "infinite", "bias"]))
    hidden = (torch.rand(shape) < 0.4) & (torch.arange(shape[-1]) > 0)
    infinite = torch.where(hidden, -torch.inf, 0.0)
    return {"none": None, "bool": hidden, "infinite": infinite, "bias": torch.randn(shape)}[kind]


def draw_layout(data):
    batch, batch_first = data.draw(st.sampled_from([(), (1,), (3,)])), data.draw(st.booleans())

    def sequence(length, width):
        return torch.randn((*batch, length, width) if batch_first else (length, *batch, width))

    return batch, batch_first, sequence


@many
@given(st.data())
def test_multihead_attention(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    flag = lambda: data.draw(st.booleans())  # noqa: E731
    batch, batch_first, sequence = draw_layout(data)
    kind = data.draw(st.sampled_from(["self", "cross", "separate", "other widths"]))
    kdim, vdim = (5, 7) if kind == "other widths" else (12, 12)
    theirs = randomized(
        nn.MultiheadAttention(12, 3, 0.0, flag(), flag(), flag(), kdim, vdim, batch_first)
    )
    keys = 6 if kind == "self" else 9
    query = sequence(6, 12)
    key = query if kind == "self" else sequence(keys, kdim)
    value = key if kind in ("self", "cross") else sequence(keys, vdim)
    heads = (3 * (*batch, 1)[0],) if flag() else ()
    options = {"attn_mask": draw_mask(data, *heads, 6, keys)}
    if flag():
        options = {"attn_mask": torch.ones(6, keys, dtype=torch.bool).triu(1), "is_causal": True}
    options |= {"key_padding_mask": draw_mask(data, *batch, keys), "need_weights": flag()}
    ours = tk.accelerate(copy.deepcopy(theirs))
    assert_same(ours, theirs, query, key, value, average_attn_weights=flag(), **options)


@many
@given(st.data())
def test_transformer(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    flag = lambda: data.draw(st.booleans())  # noqa: E731
    batch, batch_first, sequence = draw_layout(data)
    activation = data.draw(
        st.sampled_from(["relu", "gelu", nn.GELU("tanh"), nn.SiLU(), torch.tanh])
    )
    options = {"batch_first": batch_first, "norm_first": flag(), "bias": flag()}
    theirs = randomized(nn.Transformer(12, 3, 2, 2, 20, 0.0, activation, **options)).train(flag())
    source_padding = draw_mask(data, *batch, 9)
    look_ahead = nn.Transformer.generate_square_subsequent_mask(6)
    masks = {
        "src_mask": draw_mask(data, 9, 9),
        "tgt_mask": look_ahead if flag() else draw_mask(data, 6, 6),
        "memory_mask": draw_mask(data, 6, 9),
        "src_key_padding_mask": source_padding,
        "tgt_key_padding_mask": draw_mask(data, *batch, 6),
        "memory_key_padding_mask": source_padding if flag() else draw_mask(data, *batch, 9),
    }
    ours = tk.accelerate(copy.deepcopy(theirs))
    with kernels() if flag() else contextlib.nullcontext():
        assert_same(ours, theirs, sequence(9, 12), sequence(6, 12), **masks)


@pytest.mark.parametrize("mask_check", [False, True])
@pytest.mark.parametrize("lengths", [[7, 3, 1], [4, 3, 4]], ids=["one full", "all padded"])
@pytest.mark.parametrize("hooked", [False, True])
def test_inference_matches_at_padded_positions_too(mask_check, lengths, hooked):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    theirs = randomized(
        nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), mask_check=mask_check)
    ).eval()
    ours, x = tk.accelerate(copy.deepcopy(theirs)), torch.randn(3, 7, 16)
    if hooked:
        ours.layers[1].register_forward_hook(lambda *args: None)
    masks = [padding(lengths, 7), *[padding(lengths, 7).flip(1)] * mask_check]
    with torch.no_grad():
        for mask in masks:
            torch.testing.assert_close(ours(x, None, mask), theirs(x, None, mask))


def test_a_float_bias_means_the_same_in_inference():
    ours = randomized(tk.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True))
    x, bias = torch.randn(2, 7, 16), torch.randn(7, 7)
    trained = ours(x, bias)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x, bias), trained)


def kernels():
    """The default route would leave such small calls to torch."""
    return tk.use_backend("triton" if torch.cuda.is_available() else "cpp")


def assert_same_on_kernels(kernel, ours, theirs, *inputs, **options):
    with kernels():
        assert_same(ours, theirs, *inputs, **options)
        with operators_run() as operators:
            ours(*inputs, **options)
    assert any(name.startswith(f"transformer_kernels::{kernel}") for name in operators)


@pytest.mark.parametrize(
    ("name", "args", "kernel"),
    [
        ("Softmax", (1,), "softmax"),
        ("LayerNorm", (8,), "layer_norm"),
        ("RMSNorm", ((3, 8),), "layer_norm"),
        ("Linear", (8, 5), "linear"),
    ],
)
def test_single_op_modules(name, args, kernel):
    theirs, built = randomized(getattr(nn, name)(*args)), getattr(tk.nn, name)(*args)
    built.load_state_dict(theirs.state_dict())
    for ours in (tk.accelerate(copy.deepcopy(theirs)), built):
        assert_same_on_kernels(kernel, ours, theirs, torch.randn(4, 3, 8))


@pytest.mark.parametrize("name", ["Softmax", "LayerNorm", "RMSNorm", "Linear", "Dropout"])
def test_jagged_tensors(name):
    args = {"Softmax": (-1,), "Linear": (8, 5), "Dropout": (1.0,)}.get(name, (8,))
    theirs = randomized(getattr(nn, name)(*args))
    x = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)], layout=torch.jagged)
    with kernels():
        assert torch.equal(tk.accelerate(copy.deepcopy(theirs))(x).values(), theirs(x).values())


def test_a_sparse_input():
    theirs, x = nn.Linear(8, 5), torch.randn(3, 8).to_sparse()
    with kernels():
        assert torch.equal(tk.accelerate(copy.deepcopy(theirs))(x), theirs(x))


def test_an_input_bias_of_another_dtype():
    theirs, x = randomized(nn.MultiheadAttention(8, 2, batch_first=True)), torch.randn(3, 5, 8)
    theirs.in_proj_bias = nn.Parameter(theirs.in_proj_bias.half())
    torch.testing.assert_close(tk.accelerate(copy.deepcopy(theirs))(x, x, x), theirs(x, x, x))


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("part", ["activation", "norm"])
def test_a_part_that_mixes_along_the_sequence_gets_the_padded_batch(part, skip_padding):
    activation = (lambda x: x.cumsum(1).tanh()) if part == "activation" else "relu"
    theirs = nn.Transformer(16, 2, 1, 1, 32, 0.0, activation, batch_first=True)
    if part == "norm":
        theirs.encoder.layers[0].norm1 = nn.LayerNorm((7, 16))
    ours = tk.accelerate(copy.deepcopy(randomized(theirs)), skip_padding=skip_padding)
    x, pad = torch.randn(3, 7, 16), padding([7, 3, 5], 7)
    assert_same(ours, theirs, x, -x, src_key_padding_mask=pad, memory_key_padding_mask=pad)


def test_cross_entropy_loss():
    options = {"weight": torch.rand(8), "ignore_index": 2, "label_smoothing": 0.1}
    losses = tk.nn.CrossEntropyLoss(**options), nn.CrossEntropyLoss(**options)
    assert_same_on_kernels(
        "cross_entropy", *losses, torch.randn(9, 8), target=torch.randint(8, (9,))
    )


@pytest.mark.parametrize(("theirs", "ours"), REPLACEMENTS.items())
def test_signatures(theirs, ours):
    for method in ("__init__", "forward"):
        found, expected = (
            [
                (p.name, p.default)
                for p in inspect.signature(getattr(cls, method)).parameters.values()
            ]
            for cls in (ours, theirs)
        )
        assert found == expected


def test_initial_weights_and_keys():
    states = []
    for package in (tk.nn, nn):
        torch.manual_seed(3)
        states.append(package.Transformer(8, 2, 1, 2, 16).state_dict())
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states, atol=0, rtol=0)


X = (5, 2, 8)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((8,), X, X), {}),
        ((X, (5, 8), (5, 8)), {}),
        (((5, 2, 6), X, X), {}),
        ((X, X, (4, 2, 8)), {}),
        ((X, (5, 3, 8), (5, 3, 8)), {}),
        ((X, X, X), {"attn_mask": (5, 4)}),
        ((X, X, X), {"attn_mask": (2, 5, 5)}),
        ((X, X, X), {"attn_mask": (2, 2, 5, 5)}),
        ((X, X, X), {"key_padding_mask": (5, 2)}),
        ((X, X, X), {"key_padding_mask": (5,)}),
    ],
)
def test_invalid_calls_raise_what_torch_raises(shapes, options):
    inputs = [torch.randn(shape) for shape in shapes]
    options = {name: torch.zeros(shape) for name, shape in options.items()}
    with pytest.raises((AssertionError, RuntimeError)) as theirs:
        nn.MultiheadAttention(8, 2)(*inputs, **options)
    with pytest.raises(theirs.type):
        tk.nn.MultiheadAttention(8, 2)(*inputs, **options)


@pytest.mark.parametrize("skip_padding", [False, True])
def test_training_follows_the_same_loss_curve(skip_padding):
    theirs = nn.Transformer(16, 2, 2, 2, 32, 0.0, batch_first=True)
    ours = tk.accelerate(copy.deepcopy(theirs), skip_padding=skip_padding)
    x, pad, target = torch.randn(4, 8, 16), padding([8, 5, 3, 6], 8), torch.randint(16, (4, 8))
    masks = (None, nn.Transformer.generate_square_subsequent_mask(8), None, pad, pad, pad)
    curves = []
    for model, criterion in ((ours, tk.nn.CrossEntropyLoss()), (theirs, nn.CrossEntropyLoss())):
        optimizer, curve = torch.optim.SGD(model.parameters(), 0.05, momentum=0.8), []
        for _ in range(30):
            loss = criterion(model(x, x, *masks).mT, target.masked_fill(pad, -100))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        curves.append(curve)
    assert curves[0][-1] < curves[0][0] / 2
    assert curves[0] == pytest.approx(curves[1], rel=1e-3)


def test_dropout_has_torchs_rate_in_torchs_places():
    """The outputs' spread around their mean depends on every dropout in the layer."""
    theirs = randomized(
        nn.TransformerDecoderLayer(16, 2, 32, 0.3, batch_first=True, norm_first=True)
    )
    ours, x = tk.accelerate(copy.deepcopy(theirs)), torch.randn(1, 6, 16).expand(4000, -1, -1)
    found, expected = ours(x, x), theirs(x, x)
    assert found.var(0).mean().item() == pytest.approx(expected.var(0).mean().item(), rel=0.02)
    torch.testing.assert_close(found.mean(0), expected.mean(0), atol=0.15, rtol=0)
