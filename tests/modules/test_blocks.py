"""A residual block's one node equals its ops, and costs the host little."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels.backends import tables
from transformer_kernels.ops import blocks, routing
from transformer_kernels.ops.blocks import residual_block
from transformer_kernels.ops.branches import (
    AttentionBranch,
    FeedForwardBranch,
    LowRank,
    Norm,
    Rotary,
    Visibility,
    add_and_norm,
)
from transformer_kernels.ops.packing import Packing
from transformer_kernels.ops.seed import Seeds, replaying

from ..support import backends
from .comparison import assert_same, padding, randomized

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::UserWarning")]
NODE = "ResidualBlockBackward"


def nodes(out):
    """How many of each kind the graph of `out` has, leaves aside."""
    seen, pending = set(), [out.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return Counter(type(node).__name__ for node in seen if not hasattr(node, "variable"))


def autocast(is_on):
    return torch.autocast(torch.get_default_device().type, torch.bfloat16, is_on)


def leaf(*shape):
    return (torch.randn(shape) / (shape[-1] ** 0.5 if len(shape) == 2 else 1)).requires_grad_()


def branch_of(kind, p):
    """And its leaves. Attention has 4 heads of size 8, on 2 heads of keys."""
    sizes = {"joint": [64], "separate": [32, 16, 16], "relu": [32], "gelu": [32]}[kind.split()[0]]
    weights = [*(leaf(size, 16) for size in sizes), leaf(16, 32)]
    biases = [leaf(len(weight)) for weight in weights]
    if kind in ("relu", "gelu"):
        return FeedForwardBranch(weights, biases, kind, p), [*weights, *biases]
    memory = [leaf(3, 7, 16)] if "cross" in kind else [None]
    keys = 7 if "cross" in kind else 5
    visibility = Visibility.of(torch.randn(1, 1, 5, keys), padding([5, 2, 4], keys))
    branch = AttentionBranch(weights, biases, 4, 2, visibility, *memory, p, 0.4, (3, None))
    return branch, [*weights, *biases, *memory * ("cross" in kind)]


@pytest.mark.parametrize(
    "kind", ["joint", "joint cross", "separate", "separate cross", "relu", "gelu"]
)
@pytest.mark.parametrize(
    "ending", ["post-norm", "next rms norm", "sum", "nothing", "pre-norm", "two norms"]
)
@pytest.mark.parametrize("mode", ["plain", "dropout", "autocast", "frozen"])
def test_the_node_equals_its_ops_to_the_second_derivative(kind, ending, mode):
    p = 0.0 if mode == "plain" else 0.3
    branch, leaves = branch_of(kind, p)
    if mode == "frozen":
        for parameter in (*branch.weights, *branch.biases):
            parameter.requires_grad_(False)
    x, other, gain, shift = leaf(3, 5, 16), leaf(3, 5, 16), leaf(16), leaf(16)
    residual, norm, extra = {
        "post-norm": (x, Norm(gain, shift, 1e-5), [gain, shift]),
        "next rms norm": (other, Norm(gain, None, 1e-5, rms=True), [other, gain]),
        "sum": (x, None, []),
        "nothing": (None, None, []),
        "pre-norm": (x, None, []),
        "two norms": (x, Norm(gain, shift, 1e-5), [gain, shift]),
    }[ending]
    before = Norm(leaf(16), leaf(16), 1e-5) if ending in ("pre-norm", "two norms") else None
    extra += before[:2] if before else []
    leaves = [t for t in (x, *leaves, *extra) if t.requires_grad]
    drawn, seeds = [torch.tensor(5), torch.tensor(6)], Seeds(2)
    seeds.left = drawn[::-1]
    options = (residual, p, norm, ending in ("next rms norm", "two norms"))
    with autocast(mode == "autocast"):
        ours = residual_block(branch, x, *options, seeds, before)
        with replaying(*drawn), tk.use_backend("torch"):
            theirs = add_and_norm(branch(before(x) if before else x), *options)
    assert nodes(ours[0]) == {NODE: 1}
    assert_same_derivatives(ours, theirs, leaves, 0.03 if mode == "autocast" else 1e-5)


def assert_same_derivatives(ours, theirs, leaves, tolerance):
    upstreams, results = [torch.randn(out.shape) for out in ours if out is not None], []
    for outputs in (ours, theirs):
        outputs = [out for out in outputs if out is not None]
        pairs = zip(outputs, upstreams, strict=True)
        loss = sum((out * upstream + out.square()).sum() for out, upstream in pairs)
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        again = torch.autograd.grad(loss, leaves, create_graph=True)
        squares = sum(grad.square().sum() for grad in again)
        second = torch.autograd.grad(squares, leaves, retain_graph=True)
        results.append([outputs, first, again, second, torch.autograd.grad(loss, leaves)])
    for found, expected in zip(*results, strict=True):
        assert [t.dtype for t in found] == [t.dtype for t in expected]
        found, expected = (torch.cat([t.flatten().float() for t in ts]) for ts in (found, expected))
        assert (found - expected).norm() < tolerance * expected.norm()


def appender(items):
    return lambda *more: items.extend(more)


def featured_branch(features, p):
    """With its input and its leaves. `features` is words, such as "joint rotary packed"."""
    leaves, words = [], features.split()

    def learned(*shape):
        leaves.append(leaf(*shape))
        return leaves[-1]

    is_attention, is_joint = words[0] == "attention", "joint" in words
    sizes = [32, 16, 16] if is_attention else [32, 32] if words[0] == "gate" else [32]
    shapes = [*((size, 16) for size in ([sum(sizes)] if is_joint else sizes)), (16, 32)]
    new = (lambda *shape: leaf(*shape).detach()) if "frozen" in words else learned
    weights = [new(*shape[::-1]).t() if "transposed" in words else new(*shape) for shape in shapes]
    biases, options = [new(rows) for rows, _ in shapes], {}
    if "lora" in words:
        options["adapters"] = [
            None if index == 1 < len(shapes) - 1 else LowRank(learned(3, n), learned(m, 3), 0.5, p)
            for index, (m, n) in enumerate(shapes)
        ]
    if "normed" in words:
        options["output_norm"] = Norm(learned(16), None, 1e-5, rms=True)
    if not is_attention:
        return FeedForwardBranch(weights, biases, "silu", p, **options), learned(3, 5, 16), leaves
    packing = Packing.of(padding([5, 2, 4], 5).flip(1)) if "packed" in words else None
    if "normed" in words:
        options["query_norm"] = Norm(learned(8), None, 1e-5, rms=True)
        options["key_norm"] = None if "half" in words else Norm(learned(8), learned(8), 1e-5)
    if "rotary" in words:
        options["rotary"] = Rotary(*torch.randn(2, *((1, 11) if packing else (3, 5)), 6))
    if "cross" in words:
        options["memory"] = learned(11, 16) if packing else learned(3, 5, 16)
    bias = learned(1, 4, 5, 5) if "bias" in words else None
    visibility = Visibility.of(bias, None, True, packing, packing)
    branch = AttentionBranch(weights, biases, 4, 2, visibility, dropout_p=p, softcap=2.0, **options)
    return branch, learned(11, 16) if packing else learned(3, 5, 16), leaves


@pytest.mark.parametrize(
    "features",
    [
        "gate normed",
        "gate joint transposed",
        "gate lora frozen",
        "gate joint lora",
        "plain lora frozen",
        "plain frozen",
        "attention rotary normed",
        "attention rotary normed half packed lora frozen",
        "attention rotary joint transposed lora",
        "attention bias",
        "attention bias packed rotary joint",
        "attention bias packed cross lora",
        "attention packed cross joint transposed",
    ],
)
@pytest.mark.parametrize("mode", ["plain", "dropout", "autocast", "post-norm"])
def test_the_node_equals_its_ops_in_other_layouts(features, mode):
    p = 0.0 if mode == "plain" else 0.3
    branch, x, leaves = featured_branch(features, p)
    norm = Norm(leaf(16), None, 1e-5, rms=True)
    before, after = (None, norm) if mode == "post-norm" else (norm, None)
    drawn, seeds = list(torch.arange(10).unbind()), Seeds(5)
    seeds.left = drawn[::-1]
    taken = iter(drawn[2::2])
    adapters = [adapter and next(taken) for adapter in branch.adapters]
    heads = [], []
    branches = [
        branch._replace(store=appender(each)) if "attention" in features else branch
        for each in heads
    ]
    with autocast(mode == "autocast"):
        ours = residual_block(branches[0], x, x, p, after, False, seeds, before)[0]
        with replaying(*adapters[:-1], drawn[0], *adapters[-1:], drawn[1]), tk.use_backend("torch"):
            theirs = add_and_norm(branches[1](before(x) if before else x), x, p, after, False)[0]
    assert type(ours.grad_fn).__name__ == NODE
    outputs = [ours, *heads[0]], [theirs, *heads[1]]
    assert_same_derivatives(*outputs, [*leaves, norm.weight], 0.05 if mode == "autocast" else 1e-5)


@pytest.mark.parametrize("features", ["gate joint lora", "attention rotary normed bias packed"])
def test_other_layouts_on_triton(monkeypatch, features):
    """There too, kernels write over their inputs and into parts of a matrix."""
    pytest.importorskip("triton")
    with backends.pinned("triton", monkeypatch):
        test_the_node_equals_its_ops_in_other_layouts(features, "dropout")


def test_lora_adds_its_scaled_product():
    branch, x, _ = featured_branch("gate lora", 0.0)
    merged = [
        weight if adapter is None else weight + 0.5 * adapter.up @ adapter.down
        for weight, adapter in zip(branch.weights, branch.adapters, strict=True)
    ]
    gate, up = (x @ merged[index].T + branch.biases[index] for index in range(2))
    expected = (nn.functional.silu(gate) * up) @ merged[2].T + branch.biases[2]
    torch.testing.assert_close(residual_block(branch, x)[0], expected)


@pytest.mark.parametrize("training", [False, True])
def test_a_step_after_a_cache_equals_the_last_row(training):
    branch, x, _ = featured_branch("attention rotary normed", 0.0)
    heads, (cos, sin, _) = [], branch.rotary
    expected = residual_block(branch._replace(store=appender(heads)), x)[0][:, -1:]

    def cache(*new):
        pairs = zip(heads, new, strict=True)
        return [torch.cat((past[:, :-1].transpose(1, 2), last), 2) for past, last in pairs]

    tables = Rotary(cos[:, -1:], sin[:, -1:])
    step = branch._replace(cache=cache, rotary=tables, visibility=Visibility.of())
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(residual_block(step, x[:, -1:])[0], expected)


def test_a_gated_block_keeps_only_its_input_and_two_products():
    (branch, x, leaves), sizes = featured_branch("gate", 0.0), []
    norm = Norm(leaf(16), None, 1e-5, rms=True)

    def pack(tensor):
        if not any(tensor is parameter for parameter in (*leaves[:-1], norm.weight)):
            sizes.append(tensor.numel() // 15)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        residual_block(branch, x, x, pre_norm=norm)
    assert sorted(sizes) == [2, 16, 32, 32]


@pytest.mark.parametrize("residual", [False, True])
def test_bfloat16_weights(residual):
    layer = nn.TransformerDecoderLayer(16, 2, 32, 0.0, "gelu", norm_first=residual)
    exact, x = randomized(layer.bfloat16()).float(), torch.randn(5, 3, 16).bfloat16()
    grads = []
    for model in (tk.accelerate(copy.deepcopy(exact).bfloat16()), exact):
        input = x.to(model.linear1.weight.dtype, copy=True).requires_grad_()
        model(input, 2 * input).backward(x.to(input.dtype).flip(0))
        grads.append(torch.cat([t.grad.flatten().float() for t in (input, *model.parameters())]))
    assert (grads[0] - grads[1]).norm() < 0.03 * grads[1].norm()


def test_a_gate_and_a_transform_of_the_heads():
    x, (gate, up, down) = torch.randn(2, 5, 16), torch.randn(3, 16, 16) / 4
    silu, branch = nn.functional.silu, branch_of("separate", 0.0)[0]
    found = residual_block(FeedForwardBranch((gate, up, down), [None] * 3, silu), x, x)[0]
    torch.testing.assert_close(found, x + (silu(x @ gate.T) * (x @ up.T)) @ down.T)
    branch = branch._replace(visibility=Visibility.of(is_causal=True))
    turned = branch._replace(transform=lambda query, key: (2 * query, key), scale=0.2)
    torch.testing.assert_close(residual_block(turned, x)[0], residual_block(branch, x)[0])


def transformer(dropout=0.1, **options):
    return tk.accelerate(nn.Transformer(16, 2, 2, 2, 32, dropout, batch_first=True, **options))


@pytest.mark.parametrize("casts", [False, True])
def test_a_stack_has_a_node_for_each_block_and_draws_once(monkeypatch, casts):
    stack, x, draws, randint = transformer().decoder, leaf(3, 5, 16), [], torch.randint
    stack.norm = None
    monkeypatch.setattr(torch, "randint", lambda *a, **k: draws.append(a) or randint(*a, **k))
    with autocast(casts):
        out = stack(x, x, tgt_key_padding_mask=padding([5, 2, 4], 5), tgt_is_causal=True)
    assert (nodes(out), len(draws)) == ({NODE: 6}, 1)


def test_a_float_padding_mask_keeps_the_blocks_whole():
    stack, x = transformer().encoder, leaf(3, 5, 16)
    bias = torch.randn(3, 5).masked_fill(padding([5, 2, 4], 5), -torch.inf)
    assert nodes(stack(x, None, bias))[NODE] == 4


def test_each_site_has_a_seed_of_its_own():
    seeds, like = Seeds(3), torch.zeros(1)
    assert len({int(seed) for _ in range(4) for seed in seeds.take(like)}) == 8


def test_a_hook_leaves_the_other_blocks_whole():
    layer, x = transformer().decoder.layers[0], leaf(3, 5, 16)
    layer.linear1.register_forward_hook(lambda *args: None)
    assert nodes(layer(x, x))[NODE] == 2


def test_a_stack_summarises_its_mask_once_and_sees_it_refilled(monkeypatch):
    mask_spans = pytest.importorskip("transformer_kernels.backends.triton.attention.mask_spans")
    summaries, summarize = [], mask_spans._summarize
    monkeypatch.setattr(mask_spans, "_summarize", lambda m: summaries.append(1) or summarize(m))
    theirs = randomized(nn.Transformer(16, 1, 2, 1, 16, 0.0, batch_first=True).encoder)
    ours, x, mask = tk.accelerate(copy.deepcopy(theirs)), torch.randn(1, 7, 16), torch.zeros(7, 7)
    with backends.pinned("triton", monkeypatch):
        for passes in (1, 2):
            mask.data.normal_()
            assert_same(ours, theirs, x, mask=mask)
            assert len(summaries) == passes


def test_masks_and_a_frozen_layers_input_may_be_refilled_before_backward():
    stack, grads = transformer(0.0).encoder.requires_grad_(False), []
    x, upstream, hidden = leaf(3, 5, 16), torch.randn(3, 5, 16), torch.eye(5, dtype=torch.bool)
    for refills in (False, True):
        inputs = (x.clone(), hidden.clone(), padding([5, 2, 4], 5))
        out = stack(*inputs)
        for tensor in inputs * refills:
            tensor.zero_()
        grads.append(torch.autograd.grad(out, x, upstream))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    "child", ["linear1.weight", "linear2.bias", "norm1.weight", "self_attn.in_proj_bias"]
)
def test_a_parameter_of_the_wrong_shape_is_an_error(child):
    layer = transformer().encoder.layers[0]
    parameter = layer.get_parameter(child)
    parameter.data = parameter.data[..., :-1]
    with pytest.raises(tk.ArgumentError, match=child.replace("_", ".").split(".")[-1]):
        layer(torch.randn(3, 5, 16))


@pytest.mark.parametrize("is_torchs", [False, True])
def test_large_attention_follows_the_measured_route(monkeypatch, is_torchs):
    layer, x = transformer(0.0).encoder.layers[0], leaf(3, 5, 16)
    index, table = x.get_device(), tables.table_for(x.get_device())
    kind = routing.kind("attention/head 64/plain", x.dtype, True)
    monkeypatch.setattr(blocks, "_WORK_THAT_HIDES_THE_HOST", 0)
    tables.install(index, tables.Table(wins={kind: None if is_torchs else [0, None]}))
    try:
        assert nodes(layer(x))[NODE] == (1 if is_torchs else 2)
    finally:
        tables.install(index, table)
