"""A training step that skips padding: with no sync, compiled, and in a CUDA graph.

Without a GPU, what needs none runs on the CPU.
"""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_kernels as tk
from transformer_kernels.backends import tables
from transformer_kernels.nn import Packing
from transformer_kernels.ops import routing

from ..modules.comparison import padding, randomized, rows_of_products

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::UserWarning")]
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CPU = [torch.profiler.ProfilerActivity.CPU]
WIDTH, LENGTH, MAX_TOKENS = 32, 12, 28
LENGTHS = [[12, 3, 7, 1], [2, 12, 5, 9], [4, 4, 1, 6]]


def pair(dropout=0.0, skip_padding=True, **options):
    theirs = nn.Transformer(WIDTH, 2, 1, 1, 64, dropout, "gelu", batch_first=True, **options)
    return tk.accelerate(copy.deepcopy(randomized(theirs)), skip_padding=skip_padding), theirs


def loss(model, x, pad, given=None):
    """Of the real tokens. The model gets `given` in place of `pad`, if there is one."""
    given = pad if given is None else given
    future = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
    out = model(x, x.flip(2), None, future, None, given, given, given, tgt_is_causal=True)
    return (out * x).masked_fill(pad[..., None], 0.0).sum()


def bounded_loss(model, x, pad):
    return loss(model, x, pad, Packing.of(pad, max_tokens=MAX_TOKENS))


def step(function, model, *inputs):
    value = function(model, *inputs)
    return value.detach(), *torch.autograd.grad(value, list(model.parameters()))


def assert_agree(found, expected, tolerance=1e-4):
    found, expected = (torch.cat([t.flatten() for t in parts[1:]]) for parts in (found, expected))
    assert (found - expected).norm() < tolerance * expected.norm()


def batch(lengths, length=LENGTH):
    return torch.randn(len(lengths), length, WIDTH), padding(lengths, length)


class NoReads(TorchDispatchMode):
    """Stands in for a GPU's sync check, by refusing the operators that hand values to the host."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op._schema.name not in ("aten::nonzero", "aten::_local_scalar_dense", "aten::equal")
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def no_syncs():
    if not torch.cuda.is_available():
        with NoReads():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    ("options", "rows"),
    [({}, 23), ({"multiple_of": 16}, 32), ({"max_tokens": 25}, 25), ({"max_tokens": 99}, 48)],
)
def test_a_packing_in_place_of_the_masks(monkeypatch, norm_first, options, rows):
    (ours, theirs), (x, pad) = pair(skip_padding=False, norm_first=norm_first), batch(LENGTHS[0])
    packing, seen = Packing.of(pad, **options), rows_of_products(monkeypatch)
    assert_agree(step(loss, ours, x, pad, packing), step(loss, theirs, x, pad))
    assert seen == {rows}
    out = ours.encoder(x.masked_fill(pad[..., None], torch.nan), None, packing)
    assert out[pad].eq(0).all()
    torch.testing.assert_close(out[~pad], theirs.encoder(x, None, pad)[~pad], atol=1e-4, rtol=1e-4)


def test_a_packing_does_not_follow_its_mask():
    x, pad = batch(LENGTHS[0])
    packing, expected = Packing.of(pad, multiple_of=16), x.masked_fill(pad[..., None], 0.0)
    pad.zero_()
    assert torch.equal(packing.unpack(packing.pack(x)), expected)
    assert packing.padding.sum() == 25


@pytest.mark.parametrize(
    ("pad", "options", "cause"),
    [
        (torch.zeros(2, 3), {}, "bool"),
        (torch.zeros(3).bool(), {}, "batch, length"),
        (torch.zeros(2, 3).bool(), {"multiple_of": 0}, "multiple_of"),
        (torch.zeros(2, 3).bool(), {"max_tokens": -1}, "max_tokens"),
        (torch.zeros(2, 3).bool(), {"max_tokens": 5}, "more tokens than max_tokens"),
    ],
)
def test_wrong_packings(pad, options, cause):
    with pytest.raises(RuntimeError, match=cause):
        Packing.of(pad, **options)


def test_a_bounded_step_never_syncs():
    (ours, _), (x, pad) = pair(0.1), batch(LENGTHS[0])

    def without_a_mask(model):  # on a CPU it would be read, at no cost
        packing = Packing.of(pad, max_tokens=MAX_TOKENS)
        return model(x, x, None, None, None, packing, packing, packing, tgt_is_causal=True).sum()

    steps = [(without_a_mask, ours), *[(bounded_loss, ours, x, pad)] * x.is_cuda]
    for arguments in steps:
        step(*arguments)
        with no_syncs():
            found = step(*arguments)
        assert all(t.isfinite().all() for t in found)


@needs_a_gpu
@pytest.mark.parametrize("casts", [False, True])
def test_the_default_step_never_syncs(casts):
    (ours, theirs), inputs = pair(skip_padding=False), batch(LENGTHS[0])
    with torch.autocast("cuda", torch.bfloat16, casts):
        step(loss, ours, *inputs)
        with no_syncs():
            found = step(loss, ours, *inputs)
    assert_agree(found, step(loss, theirs, *inputs), 0.03 if casts else 1e-4)


@pytest.mark.parametrize("given", ["mask", "packing", "bound"])
def test_one_compiled_graph_skips_any_count_of_tokens(given):
    torch.compiler.reset()
    ours, theirs = pair()
    compiler = "inductor" if torch.cuda.is_available() else "aot_eager"
    function = bounded_loss if given == "bound" else loss
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    for index, lengths in enumerate(LENGTHS):
        x, pad = batch(lengths, LENGTH + index)
        inputs = (x, pad, Packing.of(pad)) if given == "packing" else (x, pad)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_agree(step(compiled, ours, *inputs), step(loss, theirs, x, pad))
            with torch.profiler.profile(activities=CPU, record_shapes=True) as profile:
                compiled(ours, *inputs)
        events = [e for e in profile.events() if e.name == "transformer_kernels::attention_forward"]
        queries = {tuple(next(filter(None, event.input_shapes))) for event in events}
        assert queries == {(1, 2, MAX_TOKENS if given == "bound" else sum(lengths), WIDTH // 2)}


def captured(function, *inputs):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = function(*inputs)
    return graph, results


@needs_a_gpu
@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize(("function", "rows"), [(bounded_loss, MAX_TOKENS), (loss, 4 * LENGTH)])
def test_a_captured_step_serves_other_batches(monkeypatch, casts, function, rows):
    (ours, theirs), (x, pad) = pair(), batch(LENGTHS[0])
    seen = rows_of_products(monkeypatch)

    def run():
        seen.clear()
        with torch.autocast("cuda", torch.bfloat16, casts, cache_enabled=False):
            return step(function, ours, x, pad)

    if function is loss:  # it packs only outside a graph, so the other kernels need a warm-up too
        with torch.autocast("cuda", torch.bfloat16, casts):
            step(loss, pair(skip_padding=False)[0], x, pad)
    graph, found = captured(run)
    assert seen == {rows}
    for lengths in LENGTHS:
        for static, fresh in zip((x, pad), batch(lengths), strict=True):
            static.copy_(fresh)
        graph.replay()
        assert_agree(found, step(loss, theirs, x, pad), 0.03 if casts else 1e-4)


@needs_a_gpu
def test_each_replay_of_a_stack_draws_new_dropout():
    (ours, _), inputs = pair(0.3), batch(LENGTHS[0])
    graph, found = captured(step, bounded_loss, ours, *inputs)
    losses = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        losses.append(found[0].item())
    assert losses[0] == losses[2] != losses[1]


@needs_a_gpu
def test_a_replay_sees_a_refilled_mask():
    (ours, theirs), x = pair(), torch.randn(2, 300, WIDTH)
    mask = torch.zeros(300, 300, dtype=torch.bool)
    with torch.no_grad():
        graph, out = captured(ours.encoder, x, mask)
        mask.copy_(torch.ones_like(mask).triu(20))
        graph.replay()
        torch.testing.assert_close(out, theirs.encoder(x, mask), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("width", "sizes"), [(WIDTH, None), (WIDTH, [0, 10**6]), (264, None)])
def test_a_compiled_count_of_tokens_on_other_routes(width, sizes):
    """A measured table may bound a route by size, and no kernel takes a head as wide as this."""
    torch.compiler.reset()
    layer = nn.TransformerEncoderLayer(width, 1, 32, 0.0, batch_first=True, norm_first=True)
    stack = tk.accelerate(nn.TransformerEncoder(layer, 1), skip_padding=True)
    x, pad = torch.randn(2, 5, width), padding([5, 2], 5)
    rivals = ("layer_norm", "add_layer_norm", "linear+activation")
    wins = {routing.kind(rival, x.dtype, True): sizes for rival in rivals}
    table = tables.table_for(x.get_device())
    tables.install(x.get_device(), tables.Table(wins=wins))
    try:
        found = torch.compile(stack, fullgraph=True, backend="aot_eager")(x, None, pad)
    finally:
        tables.install(x.get_device(), table)
    torch.testing.assert_close(found, stack(x, None, pad), atol=1e-4, rtol=1e-4)
