"""Each decoder's layout against its stock model."""

import copy
import gc
import weakref

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.integrations import batching

from .decoders import NAMES, batch_for, by_layers, cache_keyword, cache_of, pair
from .encoders import TOKENS, assert_close, fused_runs, gradients
from .test_blocks import NODE, autocast, nodes

pytestmark = pytest.mark.usefixtures("device")
SOME = ["llama", "gemma2", "gpt2"]


def cached(outputs):
    return [t for layer in cache_of(outputs).layers for t in (layer.keys, layer.values)]


def assert_same(ours, theirs, batch, skips=False):
    """The last hidden state, the cache if there is one, and the gradients through both."""
    results = []
    for model in (ours, theirs):
        out = model(**batch)
        tensors = [out[0], *(cached(out) if cache_of(out) is not None else ())]
        if skips and model is theirs:
            mask = batch["attention_mask"][..., None]
            tensors = [out[0] * mask, *(t * mask[:, None, -t.size(2) :] for t in tensors[1:])]
        torch.manual_seed(1)
        loss = sum((t * torch.randn(t.shape)).sum() for t in tensors) / 4
        results.append((tensors, gradients(model, loss)))
    assert_close(*results)
    return results[0][0][0]


@pytest.mark.parametrize("name", NAMES)
def test_every_position_and_the_cache_equal_stock(name):
    ours, theirs = pair(name, "AutoModel")
    for side in ("left", "right"):
        with fused_runs() as runs:
            assert_same(ours, theirs, batch_for(side))
        assert runs == [(33, 4)]


@pytest.mark.parametrize("name", NAMES)
def test_skipped_padding_is_packed_once_into_whole_blocks(name):
    ours, theirs = pair(name, "AutoModel", skip_padding=True)
    for side in ("left", "right"):
        with fused_runs() as runs:
            out = assert_same(ours, theirs, batch_for(side), skips=True)
        assert (runs, nodes(out)[NODE]) == ([(TOKENS, 4)], 4)


def test_a_window_counts_the_padding_between_tokens():
    ours, theirs = pair("mistral", "AutoModel", skip_padding=True)
    batch = batch_for() | {"use_cache": False}
    batch["attention_mask"][0, 3:6] = 0
    assert_same(ours, theirs, batch, skips=True)


@pytest.mark.parametrize("name", NAMES)
def test_position_ids_that_restart_separate_sequences_as_in_stock(name):
    ours, theirs = pair(name, "AutoModel")
    positions = torch.cat([torch.arange(length) for length in (6, 1, 4)])[None]
    batch = {"input_ids": batch_for()["input_ids"][:2], "position_ids": positions}
    for use_cache in (False, True):  # transformers separates them only without a cache
        with fused_runs() as runs:
            assert_same(ours, theirs, batch | {"use_cache": use_cache})
        assert runs == [(22, 4)]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_classifier_skips_padding_unasked(monkeypatch, name, side):
    monkeypatch.setattr(batching, "is_worth_a_sync", lambda _: True)
    (ours, theirs), batch = pair(name, "AutoModelForSequenceClassification"), batch_for(side)
    batch["input_ids"] *= batch["attention_mask"]
    with fused_runs() as runs:
        assert_close(ours(**batch).logits, theirs(**batch).logits)
    assert runs == [(TOKENS, 4)]


@pytest.mark.parametrize("shape", [(3, 1, 11, 11), (3, 15)])
def test_a_mask_of_four_dimensions_or_past_the_last_token(shape):
    ours, theirs = pair("llama", "AutoModel")
    batch = batch_for() | {"attention_mask": torch.randn(shape).relu()}
    with fused_runs() as runs:
        assert_same(ours, theirs, batch)
    assert runs == [(33, 4)]


@pytest.mark.parametrize("name", NAMES)
def test_greedy_tokens_and_their_logits_equal_stock(name):
    ours, theirs = pair(name, skip_padding=True)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    batch = batch_for("left")
    with fused_runs() as runs:
        found, expected = (by_layers(model, **batch, **options) for model in (ours, theirs))
    assert_close((found.sequences, found.logits), (expected.sequences, expected.logits))
    assert runs == [(TOKENS, 4)] + [(3, 4)] * 4


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"cache_implementation": "static", "disable_compile": True},
        {"prompt_lookup_num_tokens": 2},
    ],
)
def test_other_ways_to_generate(name, options):
    ours, theirs = pair(name)
    ids = batch_for()["input_ids"][:1, :4].repeat(1, 2)
    with fused_runs() as runs:
        found, expected = (by_layers(m, ids, max_new_tokens=5, **options) for m in (ours, theirs))
    assert torch.equal(found, expected)
    assert len(runs) > 1


def test_a_quantised_cache():
    transformers = pytest.importorskip("transformers", "5.27", "its other caches need a package")
    ours, theirs = pair("llama")
    options = {"cache_implementation": "quantized", "cache_config": {"backend": "fp8"}}
    options |= batch_for("left") | {"output_logits": True, "return_dict_in_generate": True}
    with fused_runs() as runs:
        found, expected = (model.generate(max_new_tokens=4, **options) for model in (ours, theirs))
    assert type(found.past_key_values) is transformers.QuantizedCache
    assert_close(found.logits, expected.logits)
    assert len(runs) == 4


@pytest.mark.parametrize("name", SOME)
def test_training_continues_a_cache(name):
    (ours, theirs), ids, results = pair(name), batch_for()["input_ids"], []
    for model in (ours, theirs):
        loss = model(ids[:, 6:], labels=ids[:, 6:], **cache_keyword(model(ids[:, :6]))).loss
        results.append((loss, gradients(model, loss)))
    assert_close(*results)


def test_a_dropped_output_frees_its_cache_at_once():
    ours, _ = pair("llama", "AutoModel", skip_padding=True)
    gc.disable()
    try:
        out = ours(**batch_for())
        cache, hidden = weakref.ref(cache_of(out)), out[0]
        del out
        assert cache() is None
    finally:
        gc.enable()
    hidden.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", SOME)
def test_checkpointing_replays_the_dropout(name, reentrant):
    rates = {} if name == "gpt2" else {"attention_dropout": 0.2}
    ours, results = pair(name, skip_padding=True, **rates)[0].train(), []
    batch = batch_for()
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for checkpoints in (True, False):
        if not checkpoints:  # still layer by layer, so that the same seeds are drawn
            for module in ours.modules():
                if hasattr(module, "_gradient_checkpointing_func"):
                    module._gradient_checkpointing_func = lambda function, *args: function(*args)
        torch.manual_seed(0)
        with fused_runs() as runs:
            results.append(gradients(ours, ours(**batch, labels=batch["input_ids"]).loss))
        assert runs == [(TOKENS, 2)] * (4 if checkpoints else 2)
    assert_close(*results)


def test_checkpointing_drops_the_cache_and_so_separates_sequences():
    ours, theirs = pair("llama", "AutoModel")
    for model in (ours, theirs):
        model.train().gradient_checkpointing_enable()
    batch = {"input_ids": batch_for()["input_ids"], "position_ids": torch.arange(11)[None] % 4}
    assert_same(ours, theirs, batch)
    with torch.no_grad():
        assert_close(ours(**batch)[0], theirs(**batch)[0])


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("casts", [False, True])
def test_bfloat16_has_stocks_dtypes_and_accuracy(name, casts):
    ours, theirs = pair(name, "AutoModel")
    batch, upstream, results = batch_for(), torch.randn(3, 11, 32), []
    for model in (ours, copy.deepcopy(theirs), theirs):
        is_exact = model is theirs
        model = model if casts or is_exact else model.bfloat16()
        with autocast(casts and not is_exact):
            out = model(**batch)
        grads = gradients(model, (out[0] * upstream).sum())
        results.append([out[0], *cached(out), torch.cat([g.flatten() for g in grads.values()])])
    for found, stock, exact in zip(*results, strict=True):
        assert found.dtype == stock.dtype
        assert (found - exact).norm() <= 2 * (stock - exact).norm()


@pytest.mark.parametrize(("name", "skip_padding"), [("qwen3", True), ("gpt2", False)])
def test_compiled_as_one_graph(name, skip_padding):
    ours, theirs = pair(name, "AutoModel", skip_padding, sliding_window=64)
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_same(ours, theirs, batch_for(), skip_padding)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    is_transposed = model.config.model_type == "gpt2"
    config = peft.LoraConfig(
        r=4, lora_alpha=8, target_modules="all-linear", fan_in_fan_out=is_transposed, **options
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["llama", "phi3", "gemma3_text", "gpt2"])
def test_fine_tuning_follows_stocks_loss_curve(name, lora):
    models, curves = pair(name, skip_padding=True), []
    batches = [batch_for() for _ in range(2)]
    for batch in batches:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    with fused_runs() as runs:
        for model in map(with_lora, models) if lora else models:
            optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-6), []
            for batch in batches * 6:
                loss = model(**batch).loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            curves.append(torch.tensor(losses))
    assert runs == [(TOKENS, 4)] * 12
    assert curves[1][-1] < curves[1][1] - 0.3
    torch.testing.assert_close(*curves, atol=1e-3, rtol=0)


def test_float32_lora_with_dropout_on_bfloat16_weights_stays_in_the_blocks():
    model = with_lora(pair("llama")[1].bfloat16(), lora_dropout=0.5, init_lora_weights=False)
    ours, batch = tk.accelerate(copy.deepcopy(model)), batch_for()
    found, expected = (gradients(m, m.eval()(**batch).logits.square().sum()) for m in (ours, model))
    assert {grad.dtype for grad in found.values()} == {torch.float32}
    found, expected = (
        torch.cat([g.flatten() for g in each.values()]) for each in (found, expected)
    )
    assert (found - expected).norm() < 0.05 * expected.norm()
    first, second = (ours.train()(**batch).logits for _ in range(2))
    assert nodes(first)[NODE] == 4
    assert not torch.equal(first, second)
