import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import transformer_kernels as tk

from .comparison import assert_same, padding, randomized

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::UserWarning")]


def encoder(layer_class=nn.TransformerEncoderLayer):
    torch.manual_seed(0)
    return randomized(nn.TransformerEncoder(layer_class(16, 2, 32, 0.0, batch_first=True), 2))


def test_parameters_optimizers_ties_and_checkpoints_stay_valid():
    model = nn.Sequential(nn.Embedding(9, 16), encoder(), nn.Linear(16, 9))
    model[2].weight = model[0].weight
    parameters, saved = list(model.parameters()), copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(parameters)
    assert tk.accelerate(model) is model
    assert type(model[1].layers[0].self_attn) is nn.MultiheadAttention
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    model(torch.randint(9, (2, 5))).square().sum().backward()
    optimizer.step()
    assert not any(torch.equal(model.state_dict()[name], saved[name]) for name in saved)
    model.load_state_dict(saved)
    assert model[2].weight is model[0].weight


class Doubling(nn.TransformerEncoderLayer):
    def _sa_block(self, x, attn_mask, key_padding_mask, is_causal=False):
        return 2 * super()._sa_block(x, attn_mask, key_padding_mask * 2, is_causal)


class OurDoubling(Doubling, tk.nn.TransformerEncoderLayer):
    pass


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(16, 2), nn.Linear(2, 32)
        self.weight, self.bias = base.weight, base.bias

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_it_says_what_it_replaced_and_left(capsys):
    tk.accelerate(encoder(Doubling), skip_padding=True, verbose=True)
    report = capsys.readouterr().err
    assert "replaced 2 x MultiheadAttention" in report
    assert "left 2 x Doubling: a subclass of TransformerEncoderLayer" in report
    assert "zeroed but not skipped" in report


CHANGES = {
    "attention hook": lambda layer: layer.self_attn.register_forward_hook(
        lambda m, i, o: (-o[0], None)
    ),
    "linear hook": lambda layer: layer.linear1.register_forward_hook(lambda m, i, o: o.flip(1)),
    "norm pre-hook": lambda layer: layer.norm1.register_forward_pre_hook(lambda m, i: i[0].flip(1)),
    "dropout hook": lambda layer: layer.dropout2.register_forward_hook(lambda m, i, o: 3 * o),
    "layer hook": lambda layer: layer.register_forward_hook(lambda m, i, o: o.flip(1)),
    "patched forward": lambda layer: setattr(layer.norm2, "forward", torch.tanh),
    "lora": lambda layer: setattr(layer, "linear1", LowRank(layer.linear1)),
    "pruning": lambda layer: prune.l1_unstructured(layer.linear1, "weight", 0.5),
    "parametrization": lambda layer: parametrizations.weight_norm(layer.linear1),
    "rms norm": lambda layer: setattr(layer, "norm1", nn.RMSNorm(16)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_changed_first", [False, True])
def test_changes_to_a_child_take_effect(change, is_changed_first):
    theirs, ours = encoder(), encoder()
    if not is_changed_first:
        tk.accelerate(ours)
    for model in (theirs, ours):
        torch.manual_seed(5)
        CHANGES[change](model.layers[0])
    tk.accelerate(ours)
    x, pad = torch.randn(2, 5, 16), padding([5, 3], 5)
    assert_same(ours, theirs, x, src_key_padding_mask=pad)
    expected = theirs(x, None, pad)
    with torch.no_grad():  # where torch's own fast path would bypass most of them
        torch.testing.assert_close(ours.eval()(x, None, pad)[~pad], expected[~pad])


@pytest.mark.parametrize("layer_class", [Doubling, OurDoubling])
def test_an_overridden_block_takes_effect(layer_class):
    ours, x = tk.accelerate(encoder(layer_class)), torch.randn(2, 5, 16)
    assert_same(ours, encoder(Doubling), x, src_key_padding_mask=padding([5, 3], 5))


def test_custom_encoders_are_left_as_given():
    custom = encoder()
    model = tk.nn.Transformer(16, 2, 1, 1, 32, custom_encoder=custom, batch_first=True)
    assert type(model.encoder) is nn.TransformerEncoder
    assert type(model.decoder.layers[0]) is tk.nn.TransformerDecoderLayer
    assert model(torch.randn(2, 5, 16), torch.randn(2, 3, 16)).shape == (2, 3, 16)


def test_weights_changed_through_data_are_seen():
    ours, theirs, x = tk.accelerate(encoder()).eval(), encoder().eval(), torch.randn(2, 5, 16)
    with torch.no_grad():
        ours(x)
        for model in (ours, theirs):
            model.layers[0].linear1.weight.data.mul_(2)
        torch.testing.assert_close(ours(x), theirs(x))


def test_nested_tensors_go_to_torch():
    ours, theirs = tk.accelerate(encoder()).eval(), encoder().eval()
    x = torch.nested.nested_tensor([torch.randn(3, 16), torch.randn(5, 16)])
    with torch.no_grad():
        torch.testing.assert_close(ours(x).unbind(), theirs(x).unbind())


def test_it_needs_a_module():
    with pytest.raises(TypeError, match="model"):
        tk.accelerate(torch.relu)
