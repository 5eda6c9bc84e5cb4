"""`quantize` on whole models. Each is compared with a float model with the rounded weights."""

import copy
import io

import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn

import transformer_kernels as tk
from transformer_kernels import backends
from transformer_kernels.ops import blocks, int8_weight
from transformer_kernels.ops.int8_weight import Int8Weight
from transformer_kernels.seq2seq import Seq2SeqTransformer

from . import decoders, encoders, test_encoder_decoders
from .test_decoders import with_lora


@pytest.fixture
def launches(monkeypatch):
    """The rows of each launch of the kernel. Converting a weight to floats fails the test."""
    module = backends.load("cpp")
    rows, kernel = [], module.int8_linear
    monkeypatch.setattr(
        module, "int8_linear", lambda out, *args: (rows.append(len(out)), kernel(out, *args))
    )
    monkeypatch.setattr(int8_weight, "_log_once", lambda op: pytest.fail(f"{op} ran on floats"))
    return rows


def int8_names(model):
    return [name for name, weight in model.named_parameters() if type(weight) is Int8Weight]


def with_rounded_weights(stock, quantized):
    for name in int8_names(quantized):
        path, _, leaf = name.rpartition(".")
        rounded = quantized.get_parameter(name).dequantize()
        setattr(stock.get_submodule(path), leaf, nn.Parameter(rounded))
    return stock


def assert_near(found, expected):
    """What is left is the rounding of the activations."""
    assert (found - expected).norm() < 0.03 * expected.norm()


def mlp():
    return nn.Sequential(nn.Linear(40, 70), nn.GELU(), nn.Linear(70, 33), nn.Linear(33, 2))


def hugging_face(name):
    if name == "bert":
        return encoders.build(name), encoders.batch_for(name)
    if name in decoders.NAMES:
        return decoders.pair(name, hidden_size=64)[1], decoders.batch_for()
    batch = encoders.batch_for(name)
    batch |= {f"decoder_{key}": value for key, value in batch.items()}
    return test_encoder_decoders.pair(name)[1], batch


@pytest.mark.parametrize("order", ["quantize alone", "quantize first", "accelerate first"])
@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "t5"])
@torch.no_grad()
def test_hugging_face(name, order, launches, monkeypatch):
    stock, batch = hugging_face(name)
    model = copy.deepcopy(stock)
    if order == "accelerate first":
        tk.accelerate(model, skip_padding=True)
    tk.quantize(model)
    if order == "quantize first":
        tk.accelerate(model, skip_padding=True)
    monkeypatch.setattr(blocks, "add_and_norm", lambda *args: pytest.fail("a block ran op by op"))
    found, real = model(**batch)[0], batch["attention_mask"].bool()
    assert len(launches) == len(int8_names(model)) > 8
    if order != "quantize alone":
        assert launches.count(encoders.TOKENS) >= len(launches) - 1  # all but a head or a pooler
    assert_near(found[real], with_rounded_weights(stock, model)(**batch)[0][real])


@pytest.mark.parametrize("accelerates", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_torchs_transformer(accelerates, mode, launches):
    stock = nn.Transformer(48, 4, 1, 1, 80, batch_first=True).eval()
    model = tk.quantize(copy.deepcopy(stock))
    model = tk.accelerate(model) if accelerates else model
    source, target = torch.randn(3, 9, 48), torch.randn(3, 5, 48)
    with mode():
        found = model(source, target)
    assert len(launches) == 11
    assert_near(found, with_rounded_weights(stock, model)(source, target))


def test_seq2seq_with_a_tied_head(launches):
    stock = Seq2SeqTransformer(50, 50, 64, 4, 1, 80, tie_embeddings=True).eval()
    model, ids = tk.quantize(copy.deepcopy(stock)), torch.randint(3, 50, (2, 7))
    assert type(model.output.weight) is Int8Weight
    assert torch.equal(model.target_embedding.weight, stock.target_embedding.weight)
    stock = with_rounded_weights(stock, model)
    assert_near(model(ids, ids), stock(ids, ids))
    assert len(launches) == 12
    assert torch.equal(model.generate(ids, 4, 4), model.generate(ids, 4, 4, use_cache=False))


@torch.no_grad()
def test_lora_stays_in_floats(launches):
    stock, batch = hugging_face("llama")
    stock = with_lora(stock).eval()
    model = tk.accelerate(tk.quantize(copy.deepcopy(stock)))
    assert not any("lora" in name for name in int8_names(model))
    assert_near(model(**batch).logits, with_rounded_weights(stock, model)(**batch).logits)
    assert len(launches) == len(int8_names(model))


@pytest.mark.parametrize("accelerates", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_training_is_a_clear_error(name, accelerates):
    model, batch = hugging_face(name)
    model = tk.quantize(tk.accelerate(model) if accelerates else model).train()
    loss = model(**batch, labels=batch["input_ids"]).loss
    with pytest.raises(RuntimeError, match="cannot be trained"):
        loss.backward()
    weight = model.lm_head.weight.data
    for change in (weight.add_, weight[:3].copy_, lambda value: weight.__setitem__(3, value)):
        with pytest.raises(RuntimeError, match="cannot be trained or changed"):
            change(torch.ones(()))


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@torch.no_grad()
def test_safetensors(name, tmp_path):
    (model, batch), (other, _) = hugging_face(name), hugging_face(name)
    file = tmp_path / "int8.safetensors"
    save_model(tk.quantize(model), file)
    with pytest.raises(RuntimeError, match="size mismatch"):
        load_model(other, file)
    load_model(tk.quantize(other), file)
    assert torch.equal(other(**batch)[0], model(**batch)[0])


def test_from_pretrained_refuses_int8_and_load_model_reads_it(tmp_path):
    (model, _), (other, _) = hugging_face("llama"), hugging_face("llama")
    tk.quantize(model).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    load_model(tk.quantize(other), tmp_path / "model.safetensors")
    assert torch.equal(other.lm_head.weight.codes, model.lm_head.weight.codes)


def test_the_stored_format():
    layer = nn.Linear(33, 70, bias=False)
    layer.weight.data.zero_()[:, [0, 2]] = torch.tensor([25.0, 6.75])
    state = tk.quantize(layer).state_dict()
    assert state["weight.int8_format"].tolist() == [1, 33]
    assert state["weight.int8_scales"].tolist() == [0.25] * 70
    assert state["weight"].shape == (2, 16, 64, 4)
    assert state["weight"][1, 7, 5].tolist() == [128 + 127] * 2 + [128 + 73] * 2
    assert state["weight"][1, 7, 6].tolist() == [128] * 4
    for message, change in {
        "int8 format 2": {"weight.int8_format": torch.tensor([2, 33])},
        "saved for 34 inputs": {"weight.int8_format": torch.tensor([1, 34])},
        "int8_scales of shape": {"weight.int8_scales": torch.ones(71)},
    }.items():
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state | change)
    with pytest.raises(RuntimeError, match=r"Missing key.*int8_scales"):
        layer.load_state_dict({})


@torch.no_grad()
def test_copies_casts_and_float_checkpoints():
    stock, x = mlp(), torch.randn(3, 40)
    model = tk.quantize(tk.quantize(copy.deepcopy(stock)))
    expected, file = model(x), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded, assigned = tk.quantize(mlp()), tk.quantize(mlp().to("meta"))
    loaded.load_state_dict(stock.state_dict())
    assigned.load_state_dict(model.state_dict(), assign=True)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False), loaded, assigned):
        assert int8_names(twin) == ["0.weight", "2.weight"] and torch.equal(twin(x), expected)
        assert "0.weight.int8_scales" in twin.state_dict()
    with torch.autocast("cpu"):
        assert model[0](x).dtype == torch.bfloat16
    assert_near(model.bfloat16()(x.bfloat16()).float(), expected)
    assert model[0].weight.dtype == torch.bfloat16 and len(int8_names(model)) == 2
    assert model.to("meta")[0].weight.codes.is_meta


@torch.no_grad()
def test_compile(launches):
    model, x = tk.accelerate(tk.quantize(mlp())), torch.randn(3, 40)
    found = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert launches == [3, 3]
    torch.testing.assert_close(found, model(x))


def test_exclude_and_bad_input():
    assert int8_names(tk.quantize(mlp(), exclude=["2*"])) == ["0.weight"]
    model = mlp()
    with pytest.raises(tk.ArgumentError, match="'head', which names no module"):
        tk.quantize(model, exclude=["head"])
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(tk.ArgumentError, match=r"2\.weight holds NaN"):
        tk.quantize(model)
    assert not int8_names(model)
    with pytest.raises(TypeError, match="Module"):
        tk.quantize(model.state_dict())
