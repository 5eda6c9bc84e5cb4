"""Which back end a call takes, and that it is decided once."""

import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import transformer_kernels as tk
from transformer_kernels import backends
from transformer_kernels.backends import cpp, products, tables
from transformer_kernels.backends import torch as composed
from transformer_kernels.ops import replay, routing, signature
from transformer_kernels.tuning import crossovers

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def wins():
    """Sets the CPU's measured table."""
    measured = tables.table_for(-1)
    yield lambda entries: tables.install(-1, tables.Table(wins=entries, origin="a test"))
    tables.install(-1, measured)


@contextlib.contextmanager
def launches():
    """The names of the extension's kernels that run in the block."""
    names = []

    def spy(name, kernel):
        return lambda *args: (names.append(name), kernel(*args))

    kernels = [name for name in vars(cpp) if name.endswith(("_forward", "entropy", "product"))]
    with mock.patch.multiple(cpp, **{name: spy(name, getattr(cpp, name)) for name in kernels}):
        yield names


def softmax_is_ours(size):
    with launches() as names:
        tk.softmax(torch.randn(size))
    return bool(names)


def test_the_table_gives_a_half_open_range(wins, caplog):
    wins({"softmax/32-bit/inference": [10, 20]})
    with caplog.at_level(logging.INFO, "transformer_kernels"):
        assert [softmax_is_ours(size) for size in (9, 10, 19, 20)] == [False, True, True, False]
    (message,) = caplog.messages
    assert "sizes outside [10, 20) of softmax/32-bit/inference (a test)" in message
    wins({"softmax/32-bit/inference": None})
    assert not softmax_is_ours(2**17)
    with tk.use_backend("cpp"):
        assert softmax_is_ours(2**17)
    wins({})
    assert [softmax_is_ours(size) for size in (10, 2**17)] == [False, True]


def test_a_capture_takes_ours_for_small_calls_too(wins):
    wins({"softmax/32-bit/inference": [10, 20]})
    with routing.capturing():
        assert [softmax_is_ours(size) for size in (1, 19, 20)] == [True, True, False]
    assert not softmax_is_ours(1)


def test_threads_capture_fused_steps_in_turn_on_one_stream(monkeypatch):
    """On a stand-in for CUDA's graphs, which runs the step on the CPU."""
    active, captures = [], []

    @contextlib.contextmanager
    def capture(graph, stream, capture_error_mode):
        active.append(graph)
        with launches() as names:
            yield
        time.sleep(0.01)  # lets another thread in, if nothing keeps it out
        captures.append((len(active), stream, capture_error_mode, "layer_norm_forward" in names))
        active.pop()

    for name in ("CUDAGraph", "Stream", "stream", "current_stream", "device"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "graph", capture)

    def run(_):
        return replay.Graph(CPU).run(lambda: tk.layer_norm(torch.ones(2, 4), (4,)))

    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(run, range(3)))
        assert captures == [(1, replay._capture_stream(CPU), "thread_local", True)] * 3
        # A thread that may be sampling holds back a capture, but not the step.
        monkeypatch.setattr(replay, "_PATIENCE", 0.01)
        with replay.drawing_between_steps(), ThreadPoolExecutor(1) as pool:
            assert pool.submit(run, 0).result().shape == (2, 4) and len(captures) == 3
            assert run(0).shape == (2, 4) and len(captures) == 4
    finally:
        replay._capture_stream.cache_clear()


@pytest.mark.parametrize(
    ("rival", "entries", "sizes"),
    [
        ("layer_norm", {}, (0, 0)),
        ("attention/head 64/padded", {}, (0, 0)),
        ("attention/head 64/padded", {"attention/16-bit/inference/head 64/padded": [5, 9]}, (5, 9)),
        ("add_layer_norm", {}, (2**22, None)),
        (None, {}, (0, None)),
    ],
)
def test_on_a_gpu_a_fused_rival_keeps_what_is_not_measured(monkeypatch, rival, entries, sizes):
    monkeypatch.setattr(routing, "default_backend", lambda *args: ("triton", "it is the default"))
    monkeypatch.setattr(tables, "table_for", lambda device: tables.Table(wins=entries))
    facts = ("op", GPU, torch.bfloat16, False, None, None, rival, None, False)
    assert routing._decide.__wrapped__(*facts) == ("triton", *sizes)


def test_a_checkpoints_two_passes_take_one_route_to_dropout():
    rival = "attention/head 64/dropout"
    assert routing.kind(rival, torch.float16, False) == routing.kind(rival, torch.float16, True)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_attention_left_to_torch_keeps_its_gradients(wins, use_reentrant):
    def attend(x):
        return tk.scaled_dot_product_attention(x, x, x, is_causal=True).sin().sum()

    x, grads = torch.randn(2, 2, 9, 8, requires_grad=True), []
    for sizes in ([0, None], None):
        wins(dict.fromkeys(crossovers.kinds(CPU), sizes))
        with launches() as names:
            checkpoint(attend, x, use_reentrant=use_reentrant).backward()
        assert bool(names) == bool(sizes)
        grads.append(x.grad)
        x.grad = None
    torch.testing.assert_close(*grads)


def test_varying_lengths_are_decided_once(wins):
    def step(length):
        x = torch.randn(2, 2, length, 8)
        scores = tk.softmax(x @ x.mT, mask=torch.arange(length) > 0)
        x = tk.add_layer_norm(scores @ x, tk.scaled_dot_product_attention(x, x, x))
        return tk.cross_entropy(tk.linear(x, torch.eye(8))[0, 0], torch.zeros(length).long())

    wins({})
    step(2)
    with mock.patch.object(routing, "route", side_effect=AssertionError("decided again")):
        for length in range(3, 40):
            step(length)


def test_the_cache_is_bounded(wins, monkeypatch):
    wins({})
    monkeypatch.setattr(signature, "MOST_SIGNATURES", 4)
    for dim in range(1, 12):
        x = torch.randn(1, 1, 2, dim)
        tk.scaled_dot_product_attention(x, x, x)
        assert 0 < len(signature._plans()) <= 4


def test_a_known_signature_still_sees_what_has_changed():
    x, weight = torch.randn(4, 8), torch.randn(8)
    expected = F.rms_norm(x, (8,), weight)
    torch.testing.assert_close(tk.rms_norm(x, 8, weight), expected)
    torch.testing.assert_close(tk.rms_norm(torch._neg_view(x), 8, weight), -expected)
    assert tk.rms_norm(x, 8, weight.requires_grad_()).requires_grad
    with torch.no_grad():
        assert not tk.rms_norm(x, 8, weight).requires_grad
    with pytest.raises(tk.ArgumentError, match="weight"):
        tk.rms_norm(x, 8, weight[:7])
    with tk.use_backend("cpp"):
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                assert tk.linear(x, x).dtype == dtype


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_flops_are_counted(activation):
    x, weight = torch.randn(256, 512, requires_grad=True), torch.randn(512, 512)
    with FlopCounterMode(display=False) as counter:
        hidden = tk.linear(x, weight, activation=activation)
        tk.linear_cross_entropy(hidden, weight, torch.zeros(256).long()).backward()
    assert counter.get_total_flops() == 4 * 2 * 256 * 512 * 512


def test_an_unknown_activation_is_an_error_on_torch_too():
    with pytest.raises(KeyError, match="swish"):
        composed.linear(torch.eye(2), torch.eye(2), None, None, 0.0, "swish")


def test_the_table_chooses_the_cpus_product(wins):
    wins({products.cpu_kind(torch.float32): [8, 16]})
    for rows, expected in ((7, []), (8, ["product"]), (16, [])):
        with launches() as names:
            tk.linear(torch.randn(rows, 256), torch.randn(512, 256))
        assert names == expected


@pytest.mark.parametrize(("depth", "calls"), [(255, 0), (256, 2)])
def test_a_pin_takes_tritons_product_in_backward_too(monkeypatch, device, depth, calls):
    pytest.importorskip("triton")
    product = mock.Mock(side_effect=lambda out, left, right, *_: out.copy_(left @ right))
    monkeypatch.setattr(backends.load("triton"), "product", product)
    x, weight = torch.randn(2, depth, requires_grad=True), torch.randn(depth, depth)
    with tk.use_backend("triton"):
        out = tk.linear(x, weight)
    out.sum().backward()
    assert product.call_count == calls


@pytest.mark.parametrize(
    ("speedups", "expected"),
    [
        ((0.5, 1.0, 0.9, 1.01), None),
        ((2, 2, 2, 2), [0, None]),
        ((0.5, 2, 2, 0.5), [2, 32]),
        ((1.1, 0.5, 2, 2), [8, None]),
    ],
)
def test_the_winning_range(speedups, expected):
    assert crossovers.winning_range(dict(zip((1, 4, 16, 64), speedups, strict=True))) == expected


def test_each_measured_kind_decides_its_own_call(monkeypatch, wins):
    """With a clock on which only a launch of ours is fast, every kind wins at every size."""

    def seconds(call, count, device):
        with launches() as names:
            call()
        return 0.5 if names else 1.0

    wins({})
    monkeypatch.setattr(crossovers, "_seconds", seconds)
    monkeypatch.setattr(crossovers, "_ROUNDS", 1)
    monkeypatch.setattr(crossovers, "_ELEMENTS", {"cpu": (2**13,)})
    monkeypatch.setattr(crossovers, "_BATCHES_AND_LENGTHS", {"cpu": ((2, 16),)})
    monkeypatch.setattr(crossovers, "_PRODUCT_ROWS", (4,))
    found = {}
    for index in range(2):
        found |= crossovers.measure_wins(CPU, time.time() + 600, shard=(index, 2))
    assert found == {kind: [0, None] for kind in crossovers.kinds(CPU)}
    assert not list(crossovers.measure_wins(CPU, time.time() - 1))
