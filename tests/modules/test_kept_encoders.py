"""Inference from a recorded list of launches, which must follow every change to the model."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels.backends import products
from transformer_kernels.ops.encoder import Encoder

from .encoders import assert_close, batch_for, pair


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def replays(monkeypatch):
    """Gets the `Encoder` of each call that one has answered."""
    found, run = [], Encoder.run

    def counting(self, *args):
        if (out := run(self, *args)) is not None:
            found.append(self)
        return out

    monkeypatch.setattr(Encoder, "run", counting)
    return found


def sentence(length):
    return {"input_ids": torch.randint(5, 99, (1, length))}


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "vit"])
@pytest.mark.parametrize("skip_padding", [False, True])
def test_one_list_serves_every_shape(name, skip_padding, replays):
    ours, theirs = pair(name, skip_padding=skip_padding and name != "vit")
    batches = [batch_for(name), batch_for(name, "left")]
    batches += [] if name == "vit" else [sentence(1), sentence(70), sentence(9)]
    outputs = [ours(**batch)[0] for batch in batches]  # none may share a buffer with a later one
    for batch, found in zip(batches, outputs, strict=True):
        keep = batch["attention_mask"][..., None] if "attention_mask" in batch else 1
        assert_close(found, theirs(**batch)[0] * (keep if skip_padding else 1))
    assert len(replays) == len(batches) and len(set(replays)) == 1


@pytest.mark.parametrize("form", ["int8", "bfloat16", "float16", "library products"])
def test_other_forms_equal_the_blocks(form, replays, monkeypatch):
    ours, batch = pair("bert", skip_padding=True)[0].requires_grad_(False), batch_for("bert")
    if form == "library products":
        monkeypatch.setattr(products, "extension_is_faster", lambda *_: False)
    else:
        ours = tk.quantize(ours) if form == "int8" else ours.to(getattr(torch, form))
    found = ours(**batch)[0].float()
    with torch.enable_grad():
        expected = ours(**batch)[0].float()
    assert len(replays) == 1
    assert (found - expected).norm() < (0.02 if "float16" in form else 1e-5) * expected.norm()


def _hook(layer):
    layer.output.dense.register_forward_hook(lambda module, args, out: 2 * out)


def _wrap(layer):
    forward = layer.output.dense.forward
    layer.output.dense.forward = lambda x: 2 * forward(x)


def _change_class(layer):
    class Halved(nn.Linear):
        def forward(self, x):
            return super().forward(x) / 2

    layer.output.dense.__class__ = Halved
    vars(layer.output.dense).pop("forward", None)


def _set_data(layer, change):
    weight = layer.attention.self.value.weight
    weight.data = change(weight.data)


CHANGES = {
    "in place": lambda layer: layer.output.dense.weight.mul_(2),
    "in place through data": lambda layer: layer.output.dense.weight.data.mul_(2),
    "new data": lambda layer: _set_data(layer, lambda data: 2 * data),
    "the same data transposed": lambda layer: _set_data(layer, torch.t),
    "shared memory": lambda layer: layer.share_memory().output.dense.weight.mul_(2),
    "new parameter": lambda layer: setattr(
        layer.output.dense, "bias", nn.Parameter(torch.arange(32.0))
    ),
    "no bias": lambda layer: setattr(layer.intermediate.dense, "bias", None),
    "new child": lambda layer: setattr(layer.intermediate, "intermediate_act_fn", nn.Tanh()),
    "attribute": lambda layer: setattr(layer.output.LayerNorm, "eps", 1.0),
    "dropout": lambda layer: setattr(layer.output.dropout.train(), "p", 1.0),
    "hook": _hook,
    "wrapped forward": _wrap,
    "class": _change_class,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, replays):
    models, batch = pair("bert"), sentence(9)
    before = models[0](**batch)[0]
    assert len(replays) == 1
    for model in models:
        CHANGES[change](model.encoder.layer[1])
    found, expected = (model(**batch)[0] for model in models)
    assert_close(found, expected)
    assert (found - before).abs().max() > 0.01


def test_changes_to_the_whole_model(replays, monkeypatch):
    ours, theirs = pair("bert")
    batch = sentence(9)
    ours(**batch)
    for model in (ours, theirs):
        model.encoder.layer = model.encoder.layer[:2]
    assert_close(ours(**batch)[0], theirs(**batch)[0])
    assert_close(copy.deepcopy(ours)(**batch)[0], theirs(**batch)[0])
    assert len(set(replays)) == 3
    with torch.autocast("cpu", torch.bfloat16):
        ours(**batch)
    with tk.use_backend("torch"):
        ours(**batch)
    assert len(ours(**batch, output_hidden_states=True).hidden_states) == 3
    with tk.nn.record_attention(ours) as recorded:
        ours(**batch)
    assert [len(calls) for calls in recorded.values()] == [1, 1] and len(replays) == 3
    monkeypatch.setattr(type(ours.encoder.layer[0].output), "forward", lambda _, x, y: 2 * y)
    assert_close(ours(**batch)[0], theirs(**batch)[0])
    assert_close(ours.double()(**batch)[0], theirs.double()(**batch)[0])


def test_new_int8_weights_take_effect(replays):
    ours, other = (tk.quantize(pair("bert")[0]) for _ in range(2))
    batch = sentence(9)
    ours(**batch)
    ours.load_state_dict(other.state_dict())
    assert torch.equal(ours(**batch)[0], other(**batch)[0]) and len(replays) == 3


def test_it_keeps_nothing_alive():
    ours = pair("bert")[0]
    ours(**sentence(3))
    weight = weakref.ref(ours.encoder.layer[0].output.dense.weight)
    tk.quantize(ours)(**sentence(3))
    assert weight() is None
    layer = weakref.ref(ours.encoder.layer[0])
    del ours
    gc.collect()
    assert layer() is None


def test_threads_share_the_list(replays):
    ours, theirs = pair("bert")
    batches, found = [sentence(n) for n in range(5, 45)], {}

    def work(first):
        with torch.inference_mode():
            found.update({i: ours(**batches[i])[0] for i in range(first, len(batches), 4)})

    threads = [threading.Thread(target=work, args=(first,)) for first in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for index, batch in enumerate(batches):
        assert_close(found[index], theirs(**batch)[0])
    assert len(replays) == len(batches)
