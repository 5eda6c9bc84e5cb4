"""The cached step's logits, against the whole model's."""

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import products
from transformer_kernels.ops import replay
from transformer_kernels.seq2seq import Seq2SeqTransformer
from transformer_kernels.seq2seq.decoding import CachedDecoding, RepeatedDecoding

from ..modules.comparison import randomized

SOURCES = [[5, 6, 7, 8, 2], [9, 2, 0, 0, 0], [0, 3, 0, 11, 2]]
PARENTS = [[0, 0, 1, 1, 2, 2], [1, 0, 3, 3, 5, 4], [4, 5, 0], [2, 0, 1]]


def doubled(module):
    module.register_forward_hook(lambda module, args, out: out * 2)


# Each with whether the step is still a list of launches.
CHANGES = {
    "none": (lambda model: None, True),
    "int8": (tk.quantize, True),
    "hooked head": (lambda model: doubled(model.output), True),
    "hooked norm": (lambda model: doubled(model.decoder.layers[0].norm2), False),
    "hooked dropout": (lambda model: doubled(model.decoder.layers[0].dropout1), False),
    "hooked linear": (lambda model: doubled(model.decoder.layers[1].linear1), False),
    "float64": (lambda model: model.double(), False),
}


@torch.inference_mode()
def error_of_the_cache(model):
    sources, found, expected = torch.tensor(SOURCES), [], []
    cached, repeated = CachedDecoding(model, sources, 2, 4), RepeatedDecoding(model, sources)
    count = len(SOURCES)
    for parents in map(torch.tensor, PARENTS):
        tokens, count = torch.randint(3, 40, (count,)), len(parents)
        found.append(cached.step(tokens).clone())
        expected.append(repeated.step(tokens))
        cached.select(parents), repeated.select(parents)
    return float((torch.cat(found) - torch.cat(expected)).norm() / torch.cat(expected).norm())


def model_of(norm_first=True):
    return randomized(Seq2SeqTransformer(40, 40, 32, 2, 2, 48, norm_first=norm_first)).eval()


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_steps_follow_the_model(change, norm_first, monkeypatch):
    model, (apply, is_listed), runs = model_of(norm_first), CHANGES[change], []
    run = replay.Launches.run
    monkeypatch.setattr(replay.Launches, "run", lambda self: runs.append(run(self)))
    apply(model)
    assert error_of_the_cache(model) < (1e-2 if change == "int8" else 1e-5)
    assert len(runs) == is_listed * len(PARENTS)


def test_a_list_may_hold_products_of_torch(monkeypatch):
    monkeypatch.setattr(products, "extension_is_faster", lambda rows, depth, *_: depth == 32)
    assert error_of_the_cache(model_of()) < 1e-5


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert error_of_the_cache(model_of()) < 3e-2


def test_a_launch_keeps_its_tensors_and_reports_errors():
    launches, out = replay.Launches(), torch.empty(1, 4)
    launches.add("activation_forward", out, torch.full((1, 4), 2.0), None, None, 0.0, "relu")
    others = [torch.zeros(1, 4) for _ in range(8)]  # these would take freed memory
    launches.run()
    assert out.tolist() == [[2.0] * 4] and not any(map(torch.any, others))
    with pytest.raises(TypeError):
        launches.add("activation_forward", out)
    launches.add("product", out, torch.ones(1, 2), torch.ones(2, 4).half(), None, False)
    with pytest.raises(tk.ArgumentError, match="dtype"):
        launches.run()
