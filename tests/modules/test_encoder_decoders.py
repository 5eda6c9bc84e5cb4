"""Each encoder-decoder's layout against its stock model."""

import copy

import pytest
import torch

import transformer_kernels as tk

from .comparison import randomized
from .decoders import by_layers, cache_of
from .encoders import TOKENS, assert_close, batch_for, fused_runs, gradients, transformers
from .test_blocks import NODE, nodes
from .test_decoders import with_lora

IDS = {"vocab_size": 99, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 4}
SIZES = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIZES.items()}
BART |= {"d_model": 32, "bos_token_id": 2}
AUDIO = {"num_mel_bins": 4, "max_source_positions": 11, "begin_suppress_tokens": None}
OPTIONS = {
    "t5": T5,
    "mt5": T5,  # gated, as flan-T5 is
    "bart": BART,
    "marian": BART | {"activation_function": "swish", "scale_embedding": True},
    "whisper": BART | AUDIO,
}
NAMES, SOME = list(OPTIONS), ["t5", "bart", "whisper"]
LABELS = 4 + 9 + 2


def pair(name, skip_padding=False, **options):
    """An accelerated model, and its stock original."""
    config = transformers.AutoConfig.for_model(name, **IDS | OPTIONS[name] | options)
    auto = "AutoModelForSpeechSeq2Seq" if name == "whisper" else "AutoModelForSeq2SeqLM"
    theirs = randomized(getattr(transformers, auto).from_config(config)).eval()
    return tk.accelerate(copy.deepcopy(theirs), skip_padding=skip_padding), theirs


def source(name, side="right"):
    return {"input_features": torch.randn(3, 4, 22)} if name == "whisper" else batch_for(name, side)


def labelled(name, side="right"):
    """As a collator makes it, with no mask for the decoder."""
    labels, ends = torch.randint(5, 99, (3, 9)), torch.tensor([[3], [8], [1]])
    labels = labels.scatter(1, ends, IDS["eos_token_id"]).masked_fill(torch.arange(9) > ends, -100)
    return source(name, side) | {"labels": labels}


def source_rows(name):
    return 33 if name == "whisper" else TOKENS


def results(model, batch):
    out = model(**batch)
    return out, gradients(model, out.loss)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("use_cache", [False, True])
def test_every_position_equals_stock(name, use_cache):
    models, batch = pair(name), labelled(name) | {"use_cache": use_cache}
    with fused_runs() as runs:
        (found, grads), (expected, wanted) = (results(model, batch) for model in models)
    assert runs == [(33, 4), (27, 6)]
    assert nodes(found.loss)[NODE] == 10
    for field in ("logits", "encoder_last_hidden_state"):
        assert_close(found[field], expected[field])
    assert_close(grads, wanted)
    assert (cache_of(found) is None) == (cache_of(expected) is None)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_decoder_mask_on_either_side(name, attention):
    models, batch = pair(name, attn_implementation=attention), labelled(name)
    for mask in (batch["labels"] >= 0, batch["labels"].flip(1) >= 0):
        batch["decoder_attention_mask"] = mask.long()
        with fused_runs() as runs:
            (found, grads), (expected, wanted) = (results(model, batch) for model in models)
        assert runs == [(33, 4), (27, 6)]
        assert_close(found.logits, expected.logits)
        assert_close(grads, wanted)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_skipped_in_the_source_and_after_the_labels(name, side):
    models, batch = pair(name, True), labelled(name, side)
    with fused_runs() as runs:
        (found, grads), (expected, wanted) = (results(model, batch) for model in models)
    assert runs == [(source_rows(name), 4), (LABELS, 6)]
    assert nodes(found.loss)[NODE] == 10
    real = batch["labels"] >= 0
    assert_close((found.logits[real], grads), (expected.logits[real], wanted))


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_source_that_is_all_padding(name):
    models, batch = pair(name), labelled(name)
    batch["attention_mask"][2] = 0
    assert_close(*(model(**batch).logits for model in models))


def test_a_decoder_token_without_a_label_is_not_padding():
    ours, theirs = pair("t5", True)
    batch = labelled("t5") | {"decoder_input_ids": torch.randint(5, 99, (3, 9))}
    assert_close(ours(**batch).logits, theirs(**batch).logits)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_equals_stock(name, beams):
    models = pair(name, True)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": beams}
    options |= source(name) | {"output_logits": True, "return_dict_in_generate": True}
    with fused_runs() as runs:
        found, expected = (by_layers(model, **options) for model in models)
    assert_close((found.sequences, found.logits), (expected.sequences, expected.logits))
    assert runs == [(source_rows(name), 4)] + [(3 * beams, 6)] * 5


def test_a_static_cache_runs_the_stock_decoder():
    options = source("t5") | {"max_new_tokens": 3, "cache_implementation": "static"}
    assert torch.equal(*(model.generate(**options) for model in pair("t5")))


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    models, batch = pair(name, True, dropout=0.0, dropout_rate=0.0), labelled(name)
    models[0].train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    with fused_runs() as runs:
        assert_close(*(results(model, batch)[1] for model in models))
    assert sorted(runs) == [(LABELS, 3)] * 4 + [(source_rows(name), 2)] * 4


@pytest.mark.parametrize("name", SOME)
def test_hidden_states_and_attentions(name):
    models, batch = pair(name, attn_implementation="eager"), labelled(name)
    for asked, count in (("hidden_states", 4), ("attentions", 0)):
        with fused_runs() as runs:
            found, expected = (model(**batch, **{f"output_{asked}": True}) for model in models)
        assert len(runs) == count
        for side in ("encoder", "decoder"):
            assert_close(found[f"{side}_{asked}"], expected[f"{side}_{asked}"])
    with tk.nn.record_attention(models[0]) as recorded:
        models[0](**batch)
    across = [
        weights for path, (weights,) in recorded.items() if path.endswith(("er_attn", "cAttention"))
    ]
    assert_close(across, list(expected.cross_attentions))


@pytest.mark.parametrize("hooked", [0, 1])
def test_t5s_bias_passes_between_fused_and_stock_layers(hooked):
    models, batch = pair("t5", True), labelled("t5")
    for stack in (models[0].encoder, models[0].decoder):
        stack.block[hooked].layer[0].register_forward_hook(lambda *_: None)
    with fused_runs() as runs:
        assert_close(*(results(model, batch)[1] for model in models))
    assert runs == [(TOKENS, 2), (LABELS, 3)]


def test_layerdrop_drops_the_same_layers():
    options = {"encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5, "dropout": 0.0}
    models, batch = pair("bart", **options), labelled("bart") | {"use_cache": False}
    for seed in range(4):
        logits = [torch.manual_seed(seed) and model.train()(**batch).logits for model in models]
        assert_close(*logits)


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("t5", "dropout_rate"),
        *(("bart", f"{at}dropout") for at in ("", "attention_", "activation_")),
    ],
)
def test_dropout_varies_the_states_as_much_as_stocks(name, rate):
    batch, spreads = {"input_ids": batch_for(name)["input_ids"][:1].repeat(200, 1)}, []
    for model in pair(name, **{"dropout": 0.0, rate: 0.2}):
        out = model.train()(**batch, decoder_input_ids=batch["input_ids"])
        spreads.append([t.std(0).mean() for t in (out.logits, out.encoder_last_hidden_state)])
    torch.testing.assert_close(*spreads, rtol=0.05, atol=0)


@pytest.mark.parametrize("name", ["t5", "mt5", "bart", "whisper"])
@pytest.mark.parametrize("casts", [False, True])
def test_bfloat16_has_stocks_dtypes_and_accuracy(name, casts):
    (ours, theirs), batch, found = pair(name, True), labelled(name), []
    for model in (ours, copy.deepcopy(theirs), theirs):
        is_exact = model is theirs
        model = model if casts or is_exact else model.bfloat16()
        given = {k: t.to(model.dtype) if t.is_floating_point() else t for k, t in batch.items()}
        with torch.autocast("cpu", torch.bfloat16, casts and not is_exact):
            out = model(**given)
        assert model is not ours or nodes(out.loss)[NODE] == 10
        grads = torch.cat([grad.flatten() for grad in gradients(model, out.loss).values()])
        found.append((out.logits[batch["labels"] >= 0], grads))
    for fused, stock, exact in zip(*found, strict=True):
        assert fused.dtype == stock.dtype
        assert (fused - exact).norm() <= 2 * (stock - exact).norm()


@pytest.mark.parametrize(
    ("name", "overflowing"),
    [
        ("t5", "block.0.layer.0.SelfAttention.o.weight"),
        ("bart", "layers.1.final_layer_norm.weight"),
        ("whisper", "layers.0.fc2.weight"),
    ],
)
def test_float16_is_clamped_where_stock_clamps_it(name, overflowing):
    models, batch, states = pair(name), source(name), []
    batch = {key: t.half() if t.is_floating_point() else t for key, t in batch.items()}
    with fused_runs() as runs:
        for model in models:
            encoder = model.get_encoder().half()
            encoder.get_parameter(overflowing).data[0] = 60000
            states.append(encoder(**batch, output_hidden_states=True).hidden_states)
    assert runs
    for found, expected in zip(*states, strict=True):
        torch.testing.assert_close(found.float().norm(), expected.float().norm(), rtol=0.02, atol=0)
    assert max(state.abs().max() for state in states[0]) == 64512


def test_t5_loaded_in_float16_keeps_part_of_itself_in_float32(tmp_path):
    exact, batch = pair("mt5")[1], labelled("t5")
    exact.save_pretrained(tmp_path)
    theirs = type(exact).from_pretrained(tmp_path, dtype=torch.float16)
    theirs.encoder.block[0].layer[1].DenseReluDense.wo.float()
    ours = tk.accelerate(copy.deepcopy(theirs))
    with fused_runs() as runs:
        found, stock, expected = (model(**batch).logits for model in (ours, theirs, exact))
    assert runs
    assert found.dtype == stock.dtype
    assert (found - expected).norm() <= 2 * (stock - expected).norm()


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_compiled_as_one_graph(name):
    models, batch = pair(name, True), labelled(name) | {"use_cache": False}
    torch.compiler.reset()
    models[0].compile(backend="aot_eager", fullgraph=True)
    assert_close(*(results(model, batch)[1] for model in models))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["mt5", "bart"])
def test_fine_tuning_follows_stocks_loss_curve(name, lora):
    models, batches, curves = pair(name, True), [labelled(name) for _ in range(2)], []
    with fused_runs() as runs:
        for model in map(with_lora, models) if lora else models:
            optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-6), []
            for batch in batches * 5:
                loss = model(**batch).loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            curves.append(torch.tensor(losses))
    assert runs == [(TOKENS, 4), (LABELS, 6)] * 10
    assert curves[1][-1] < curves[1][1] - 0.1
    torch.testing.assert_close(*curves, atol=1e-3, rtol=0)
