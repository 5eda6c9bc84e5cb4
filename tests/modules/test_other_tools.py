"""Tools that inspect, copy or store a model treat an accelerated one as a stock one."""

import copy
import functools
import gc
import inspect
import io
import pickle
import weakref
from types import MethodType

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import transformer_kernels as tk

from ..support.backends import operators_run
from .comparison import assert_same, padding, randomized
from .hand_written import Attention

pytestmark = pytest.mark.filterwarnings("ignore")


def stock():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    parts = (nn.TransformerEncoder(layer, 1), Attention(16), nn.LayerNorm(16), nn.Linear(16, 4))
    return randomized(nn.Sequential(*parts))


def pair(**options):
    return tk.accelerate(stock(), **options), stock()


def is_accelerated(model):
    with operators_run() as operators:
        model(torch.randn(2, 5, 16))
    return "transformer_kernels::attention_forward" in operators


def test_classes_and_signatures_stay():
    for ours, theirs in zip(*(model.modules() for model in pair()), strict=True):
        assert type(ours) is type(theirs)
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def test_dynamic_quantisation():
    ours, theirs = (torch.ao.quantization.quantize_dynamic(m, {nn.Linear}) for m in pair())
    assert type(ours[-1]) is torch.ao.nn.quantized.dynamic.Linear
    assert [type(m) for m in ours.modules()] == [type(m) for m in theirs.modules()]
    x = torch.randn(2, 5, 16)
    torch.testing.assert_close(ours[1:](x), theirs[1:](x), atol=1e-4, rtol=1e-4)


def test_a_pickle_holds_nothing_of_ours():
    ours, theirs = pair(skip_padding=True)
    file = io.BytesIO()
    torch.save(ours, file)
    file.seek(0)
    with torch.serialization.safe_globals(
        [*{type(m) for m in theirs.modules()}, nn.functional.relu]
    ):
        loaded = torch.load(file)
    assert [list(vars(m)) for m in loaded.modules()] == [list(vars(m)) for m in theirs.modules()]
    assert_same(loaded, theirs, torch.randn(2, 5, 16))
    assert is_accelerated(ours)


def test_a_deep_copy_is_accelerated_and_its_own():
    ours, theirs = pair()
    twin = copy.deepcopy(ours)
    randomized(ours)
    del ours
    assert is_accelerated(twin)
    assert_same(twin, theirs, torch.randn(2, 5, 16))


def test_shallow_copies_and_replicas_use_their_own_state():
    norm, x = tk.accelerate(nn.LayerNorm(16, elementwise_affine=False)), torch.randn(5, 16)
    shallow, replica = copy.copy(norm), norm._replicate_for_data_parallel()
    del norm
    replica.weight = replica.bias = None
    for twin in (shallow, replica):
        twin.eps = 3.0
        torch.testing.assert_close(twin(x), nn.functional.layer_norm(x, (16,), eps=3.0))
    with tk.use_backend("cpp"), operators_run() as operators:
        replica(x)
    assert any(name.startswith("transformer_kernels::") for name in operators)


def test_a_model_is_freed_without_the_garbage_collector():
    model = tk.accelerate(stock())
    gc.disable()
    try:
        parts = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
        del model
        assert not any(part() is not None for part in parts)
    finally:
        gc.enable()


def test_restore():
    ours, theirs = pair(skip_padding=True)
    assert tk.restore(ours) is ours
    assert [list(vars(m)) for m in ours.modules()] == [list(vars(m)) for m in theirs.modules()]
    assert not is_accelerated(ours)
    assert is_accelerated(tk.accelerate(tk.accelerate(ours)))
    assert not is_accelerated(tk.restore(ours))


def negated(module, *args):
    return -module.wrapped(*args)


def wrap(module):
    """As the hooks of Hugging Face's accelerate do."""
    module.wrapped, module.forward = module.forward, functools.partial(negated, module)
    return module


def test_another_tools_forward_is_kept(capsys):
    x = torch.randn(2, 5, 16)
    expected = -stock()[1](x)
    torch.testing.assert_close(tk.accelerate(wrap(stock()[1]), verbose=True)(x), expected)
    assert "another tool has replaced its forward" in capsys.readouterr().err
    ours = wrap(tk.accelerate(stock()[1]))
    twin, loaded = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    torch.testing.assert_close(tk.restore(ours)(x), expected)
    randomized(ours)
    torch.testing.assert_close((twin(x), loaded(x)), (expected, expected))
    assert [is_accelerated(m) for m in (ours, twin, loaded)] == [False, True, False]


def test_a_forward_bound_again_to_its_module():
    ours = tk.accelerate(stock()[1])
    ours.forward = MethodType(ours.forward.__func__, ours)
    assert is_accelerated(ours)


def test_a_later_change_to_the_class_takes_effect(monkeypatch):
    ours = tk.accelerate(nn.Linear(4, 4))
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: "patched")
    assert ours(torch.ones(4)) == "patched"


def test_fx_gives_the_stock_graph():
    ours, theirs = (torch.fx.symbolic_trace(model) for model in pair())
    assert ours.code == theirs.code
    assert_same(ours, theirs, torch.randn(2, 5, 16))


@pytest.mark.parametrize("method", ["script", "trace"])
def test_torchscript(method):
    (ours, theirs), x = pair(), torch.randn(2, 5, 16)
    script = torch.jit.script(ours) if method == "script" else torch.jit.trace(ours, x)
    assert "transformer_kernels::" not in str(script.inlined_graph)
    torch.testing.assert_close(script(-x), theirs(-x))
    assert is_accelerated(ours)


@pytest.mark.parametrize("training", [False, True])
def test_flops_are_the_stock_models(training):
    counts, x, pad = [], torch.randn(8, 64, 64), padding([64, *[9] * 7], 64)
    theirs = nn.ModuleList([nn.Transformer(64, 2, 1, 1, 256, batch_first=True), Attention(64, 0.1)])
    for model in (tk.accelerate(copy.deepcopy(theirs)), theirs):
        with FlopCounterMode(display=False) as counter:
            out = model.train(training)[1](model[0](x, x, None, None, None, pad, pad, pad))
            out.sum().backward()
        counts.append(counter.get_flop_counts())
    assert counts[0] == counts[1]
    assert sum(counts[0]["Global"].values()) > 10**8


def test_layers_compiled_one_by_one_share_their_graph():
    torch.compiler.reset()
    x = torch.randn(2, 5, 16)
    for step in range(3):
        theirs = randomized(Attention(16))
        ours = tk.accelerate(copy.deepcopy(theirs))
        ours.compile(fullgraph=True, backend="aot_eager")
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same(ours, theirs, x)
