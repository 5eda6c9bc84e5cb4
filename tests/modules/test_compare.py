"""`tk.compare` measures the two forms of a model, and leaves everything as it was."""

import json
import random
import threading

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import transformer_kernels as tk
from transformer_kernels.backends import cpp
from transformer_kernels.bench import comparison, timing
from transformer_kernels.nn import override


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS", 0)
    monkeypatch.setattr(timing, "_SECONDS_A_TURN", 1e-6)
    monkeypatch.setattr("gc.collect", lambda: 0)  # slow beside transformers, and only for memory


class Untidy(nn.Module):
    """Changes all the state that it can reach, and cannot be deep-copied."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 32, max_norm=1.0)
        self.norm, self.frozen = nn.BatchNorm1d(32), nn.BatchNorm1d(32).eval()
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.3, batch_first=True)
        self.lock, self.seen, self.calls = threading.Lock(), [], 0
        weight = self.scale = nn.Parameter(torch.ones(32))
        self.scaled = lambda x: self.layer(x) * weight

    def forward(self, ids, noise, on_call=lambda model: None):
        on_call(self)
        self.calls += 1
        self.seen.append(random.random() + np.random.rand())
        x = self.embedding(ids) + noise.add_(1) + torch.rand(()) + self.seen[-1]
        return {"name": "x", "hidden": self.scaled(self.frozen(self.norm(x.mT)).mT)}


def everything(model, *inputs):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), *inputs]
    return (
        [None if t is None else t.tolist() for t in (*tensors, torch.get_rng_state())],
        [(m.training, override.running(m), sorted(vars(m))) for m in model.modules()],
        [id(t) for t in (*model.parameters(), *model.buffers())],
        (model.calls, list(model.seen), random.getstate(), np.random.get_state()[1].tolist()),
        (np.random.get_state()[2], torch.is_grad_enabled()),
    )


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
@pytest.mark.parametrize("training_step", [False, True])
@pytest.mark.parametrize("is_accelerated", [False, True])
def test_leaves_everything_as_it_was(is_accelerated, training_step, ending):
    model, inputs = Untidy(), (torch.randint(9, (4, 40)), torch.randn(4, 40, 32))
    if is_accelerated:
        tk.accelerate(model)
    for weight in (model.scale, model.layer.linear1.weight):
        weight.grad = torch.ones_like(weight)
    model.norm.weight.register_post_accumulate_grad_hook(lambda weight: weight.data.zero_())
    before, address, forms = everything(model, *inputs), model.layer.linear1.weight.data_ptr(), []

    def on_call(model):
        assert model.layer.linear1.weight.data_ptr() == address
        assert not model.frozen.training
        forms.append((override.is_overridden(model.layer), model.layer.training))
        if ending and len(forms) == 6:
            raise ending

    if ending:
        with pytest.raises(ending):
            tk.compare(model, *inputs, on_call, training_step=training_step)
    else:
        result = tk.compare(model, *inputs, on_call, training_step=training_step)
        assert result.largest_difference < 1e-5 * result.largest_output
        if training_step:
            assert result.largest_gradient_difference < 1e-4 * result.largest_gradient
    assert everything(model, *inputs) == before
    assert set(forms[2:]) == {(False, training_step), (True, training_step)}


def encoder(**options):
    layer = nn.TransformerEncoderLayer(64, 4, 128, **options)
    return nn.TransformerEncoder(layer, 1, nn.LayerNorm(64), enable_nested_tensor=False)


def test_result_prints_and_is_data():
    result = tk.compare(encoder(), torch.randn(100, 8, 64), loss_fn=lambda out: out[0].sum())
    data = json.loads(json.dumps(result.as_dict()))
    assert data["speedup"] == data["stock_seconds"] / data["accelerated_seconds"]
    assert sum(data["time_shares"].values()) == pytest.approx(1)
    assert "replaced 1 x TransformerEncoder" in data["report"]
    assert f"forward and backward, on cpu: {result.speedup:.2f}x as fast" in str(result)
    assert "peak memory" in str(result)
    assert "in the gradients" in str(result)


def test_profile_names_our_kernels(monkeypatch):
    monkeypatch.setattr("transformer_kernels.bench.profile._LEAST_SHARE", 0)
    result = tk.compare(nn.Softmax(-1), torch.randn(500, 500))
    assert "our softmax_forward" in result.time_shares


@pytest.mark.parametrize("kernel", ["attention_forward", "attention_backward"])
def test_a_wrong_kernel_shows(kernel, monkeypatch):
    right = getattr(cpp, kernel)

    def wrong(*args):
        right(*args)
        next(arg for arg in args if isinstance(arg, torch.Tensor)).mul_(2)

    monkeypatch.setattr(cpp, kernel, wrong)
    result = tk.compare(encoder(), torch.randn(40, 8, 64), training_step=True)
    assert (result.largest_difference > 0.01) == (kernel == "attention_forward")
    assert result.largest_gradient_difference > 0.01


@pytest.mark.parametrize("batch_first", [False, True])
def test_skipped_rows_are_no_difference(batch_first):
    model, x = encoder(batch_first=batch_first), torch.randn(12, 12, 64)
    padding = torch.arange(12) >= torch.randint(1, 9, (12, 1))
    tk.accelerate(model, skip_padding=True)
    result = tk.compare(model, x, None, padding, training_step=True)
    assert result.largest_difference < 1e-5 < 1 < result.largest_output
    assert result.largest_gradient_difference < 1e-5 * result.largest_gradient
    assert model.skip_padding


def test_a_forward_that_another_tool_has_wrapped_stays_accelerated():
    model, forms = tk.accelerate(nn.Linear(8, 8)), set()
    model.inner = model.forward
    model.forward = lambda x: forms.add(override.is_installed(model)) or model.inner(x)
    tk.compare(model, torch.randn(2, 8))
    assert forms == {False, True}
    assert model.inner.__self__.forward is tk.nn.Linear.forward


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("training_step", [False, True])
def test_a_scripted_part_and_an_input_with_a_history(training_step):
    norm = torch.jit.script(nn.BatchNorm1d(8))
    leaf = torch.randn(4, 8, requires_grad=True)
    tk.compare(nn.Sequential(nn.ReLU(inplace=True), norm), leaf * 2, training_step=training_step)
    assert norm.training
    assert not norm.running_mean.any()
    assert leaf.grad is norm.weight.grad is None


@pytest.fixture
def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))


def test_a_cache_does_not_grow(llama):
    ids = torch.randint(50, (2, 6))
    cache = llama(ids).past_key_values
    keys = cache.layers[0].keys.detach().clone()
    result = tk.compare(llama, ids[:, :1], past_key_values=cache)
    assert result.largest_difference < 1e-5 * result.largest_output
    assert torch.equal(cache.layers[0].keys, keys)


def test_generate(llama):
    ids, options = torch.randint(3, 50, (2, 6)), {"max_new_tokens": 3, "do_sample": True}
    result = tk.compare(tk.accelerate(llama).generate, ids, pad_token_id=0, **options)
    assert result.equal_tokens == 1
    assert "fused 1 x the generation of LlamaForCausalLM" in result.report


def test_a_prompt_does_not_count_as_equal_tokens():
    class Writer(nn.Module):
        def generate(self, prompt):
            return torch.cat([prompt, torch.tensor([[7, override.is_installed(self.inner)]])], 1)

    model = Writer()
    model.inner = nn.Linear(1, 1)
    assert tk.compare(model.generate, torch.arange(9)[None]).equal_tokens == 0.5


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (torch.relu, {}, TypeError, "a method of one"),
        (nn.LazyLinear(2), {}, tk.ArgumentError, "call it once"),
        (nn.Linear(2, 2, device="meta"), {}, tk.ArgumentError, "meta device"),
        (nn.ReLU(), {"training_step": True}, tk.ArgumentError, "requires a gradient"),
        (nn.Linear(2, 2), {"loss_fn": lambda out: out}, tk.ArgumentError, "one element"),
        (nn.Linear(2, 2), {"lock": threading.Lock()}, tk.ArgumentError, "copy of the inputs"),
    ],
)
def test_refusals(model, options, error, message):
    with pytest.raises(error, match=message):
        tk.compare(model, torch.ones(3, 2), **options)
