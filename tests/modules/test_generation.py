"""`generate` on the replayed decoder, against each stock model."""

import contextlib
import copy
import gc
import inspect
import logging
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.integrations import generation
from transformer_kernels.ops import decoder, replay

from . import decoders, test_encoder_decoders
from .decoders import cache_keyword, cache_of
from .encoders import assert_close, transformers
from .test_decoders import with_lora

NAMES = [*decoders.NAMES, *test_encoder_decoders.NAMES]
STEPS = 7


def pair(name, **options):
    return (decoders if name in decoders.NAMES else test_encoder_decoders).pair(name, **options)


def prompt(name, side="left"):
    if name == "whisper":
        return test_encoder_decoders.source(name)
    return decoders.batch_for(side)


@contextlib.contextmanager
def replays():
    """Yields a list with an entry for each launch list or graph that is run."""
    runs = []

    def counting(run):
        return lambda self, *args: (runs.append(self), run(self, *args))[1]

    with pytest.MonkeyPatch.context() as patch:
        for kind in (replay.Launches, replay.Graph):
            patch.setattr(kind, "run", counting(kind.run))
        yield runs


def generate(model, batch, **options):
    torch.manual_seed(1)
    length = {"max_new_tokens": STEPS + 1, "min_new_tokens": STEPS + 1}
    return model.generate(
        **batch, **length | {"return_dict_in_generate": True, "output_logits": True} | options
    )


def tensors_of(cache):
    halves = [cache] if hasattr(cache, "layers") else vars(cache).values()
    layers = [layer for half in halves for layer in getattr(half, "layers", ())]
    assert layers and all(type(h).__name__ != "LentCache" for h in halves)
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in layers]


def assert_generates_alike(models, batch, steps=STEPS, **options):
    with replays() as runs:
        found, expected = (generate(model, batch, **options) for model in models)
    assert len(runs) == steps
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits)
    return found, expected


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("beams", [1, 3])
def test_tokens_and_logits_equal_stock(name, beams):
    assert_generates_alike(pair(name), prompt(name), num_beams=beams)


@pytest.mark.parametrize("name", ["qwen3", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_the_returned_cache_equals_stock(name, beams):
    batch = {"input_ids": prompt(name)["input_ids"]}
    found, expected = assert_generates_alike(pair(name), batch, num_beams=beams)
    assert_close(tensors_of(cache_of(found)), tensors_of(cache_of(expected)))


def test_a_conversation_continues_from_its_cache():
    models, batch = pair("gemma3_text"), prompt("gemma3_text")
    turns = []
    for model, first in zip(models, assert_generates_alike(models, batch), strict=True):
        ids = torch.cat((first.sequences, batch["input_ids"][:, -2:]), 1)
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, STEPS + 3), value=1)
        with replays() as runs:
            turns.append(
                generate(model, {"input_ids": ids, "attention_mask": mask, **cache_keyword(first)})
            )
        assert len(runs) == (STEPS if model is models[0] else 0)
    assert_close(turns[0].logits, turns[1].logits)


@pytest.mark.parametrize("name", ["mistral", "t5"])
def test_a_full_cache_grows(name, monkeypatch):
    monkeypatch.setattr(generation, "_MOST_EXPECTED_STEPS", 1)
    length = {"max_new_tokens": 140, "min_new_tokens": 140}
    assert_generates_alike(pair(name), prompt(name), 139, **length)


def test_sampling_processors_criteria_and_streamers_work():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    def stops(ids, scores, **kwargs):
        return torch.full((len(ids),), ids.size(1) == 16)

    streamer = Streamer()
    options = {"do_sample": True, "top_k": 20, "repetition_penalty": 1.5, "streamer": streamer}
    assert_generates_alike(pair("llama"), prompt("llama"), 4, stopping_criteria=[stops], **options)
    assert len(streamer) == 14 and streamer[6] is None
    assert_close(streamer[:6], streamer[7:13])


def test_guidance_has_a_second_cache():
    batch = {"input_ids": prompt("llama")["input_ids"][:1]}
    assert_generates_alike(pair("llama"), batch, 2 * STEPS, guidance_scale=2.0)


def test_an_assistant_changes_no_token():
    (ours, theirs), batch = pair("llama"), {"input_ids": prompt("llama")["input_ids"][:1]}
    assistant = copy.deepcopy(ours)
    assistant.generation_config.assistant_confidence_threshold = 0
    with replays() as runs:
        found = generate(ours, batch, assistant_model=assistant)
    assert runs and torch.equal(found.sequences, generate(theirs, batch).sequences)


def test_lora_is_part_of_the_step():
    theirs = with_lora(pair("llama")[1], init_lora_weights=False).eval()
    assert_generates_alike((tk.accelerate(copy.deepcopy(theirs)), theirs), prompt("llama"))


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_int8_weights_are_part_of_the_step(name):
    model, batch = tk.quantize(pair(name)[0]), prompt(name)
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [5 + len(ids)]}
    with replays() as runs:
        found, uncached = (generate(model, batch, use_cache=c, **forced) for c in (True, False))
    assert len(runs) == STEPS
    found, uncached = torch.stack(found.logits), torch.stack(uncached.logits)
    assert (found - uncached).norm() < 0.01 * uncached.norm()  # an input may round the other way


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_as_accurate_as_stock(dtype):
    ours, theirs = pair("llama")
    batch = prompt("llama")
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [5 + len(ids)]}
    exact = torch.stack(generate(theirs, batch, **forced).logits)
    with replays() as runs:
        found = [torch.stack(generate(m.to(dtype), batch, **forced).logits) for m in (ours, theirs)]
    assert len(runs) == STEPS
    assert (found[0] - exact).norm() <= 2 * (found[1] - exact).norm() < 0.2 * exact.norm()


def test_changed_weights_take_effect():
    models, batch = pair("gemma"), prompt("gemma")
    before, _ = assert_generates_alike(models, batch)
    for model in models:
        layer = model.model.layers[1]
        layer.input_layernorm.weight.data.mul_(-1)
        layer.self_attn.v_proj.weight.data.mul_(2)
        layer.mlp.down_proj.weight.data = layer.mlp.down_proj.weight.data.flip(0)
    after, _ = assert_generates_alike(models, batch)
    assert not torch.allclose(before.logits[-1], after.logits[-1], atol=1e-2)


def watch(model, options):
    model.model.layers[0].register_forward_hook(lambda module, args, out: out * 2)


REFUSALS = {
    "output_hidden_states is set": lambda _, options: options.update(output_hidden_states=True),
    "use_cache is False": lambda _, options: options.update(use_cache=False),
    "not a plain DynamicCache": lambda _, options: options.update(
        cache_implementation="static", disable_compile=True
    ),
    "more than padding on the left": lambda _, options: options["attention_mask"][:, -2].zero_(),
    "watches a layer": watch,
    "torch.float64": lambda model, _: model.double(),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_is_not_covered_runs_without_the_decoder(reason, caplog):
    models, batch = pair("llama"), prompt("llama")
    for model in models:
        REFUSALS[reason](model, batch)
    generation._log_refusal.cache_clear()
    with caplog.at_level(logging.INFO, "transformer_kernels"):
        assert_generates_alike(models, batch, 0)
    assert any("replayed step" in line and reason in line for line in caplog.messages)


def test_training_mode_is_replayed_only_without_dropout():
    assert_generates_alike([model.train() for model in pair("llama")], prompt("llama"))
    with replays() as runs:
        generate(pair("llama", attention_dropout=0.1)[0].train(), prompt("llama"))
        generate(with_lora(pair("llama")[0], lora_dropout=0.1).train(), prompt("llama"))
    assert not runs


def test_a_cache_that_is_read_between_steps_is_a_stock_one():
    name = (
        "cache"
        if "cache" in inspect.signature(pair("llama")[1].forward).parameters
        else "past_key_values"
    )
    seen, batch = [], {"input_ids": prompt("llama")["input_ids"]}

    def generate_and_read(model):
        cache = transformers.DynamicCache()

        def reads(ids, scores):
            if ids.size(1) == 14:
                seen.append(tensors_of(copy.deepcopy(cache)))
            return scores

        return generate(model, batch | {name: cache}, logits_processor=[reads]).logits

    with replays() as runs:
        assert_close(*map(generate_and_read, pair("llama")))
    assert len(runs) == 3
    assert_close(*seen)


def test_threads_generate_at_once():
    ours, theirs = pair("llama")
    batches = [prompt("llama") for _ in range(4)]
    with replays() as runs, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: generate(ours, batch).logits, batches))
    assert len(runs) == 4 * STEPS
    assert_close(found, [generate(theirs, batch).logits for batch in batches])


def test_copies_pickles_and_restore():
    (ours, theirs), batch = pair("llama"), prompt("llama")
    assert inspect.signature(ours.generate) == inspect.signature(theirs.generate)
    twin, gone = copy.deepcopy(ours), weakref.ref(ours)
    assert_generates_alike((pickle.loads(pickle.dumps(ours)), theirs), batch, 0)
    assert_generates_alike((tk.accelerate(ours), theirs), batch)
    gc.disable()
    try:
        del ours
        assert gone() is None
    finally:
        gc.enable()
    assert_generates_alike((twin, theirs), batch)
    assert_generates_alike((tk.restore(twin), theirs), batch, 0)
    assert "generate" not in vars(twin)


@pytest.mark.parametrize("name", ["gemma2", "t5"])
def test_the_step_from_public_ops_equals_stock(name, monkeypatch):
    """This form is the one that a GPU captures."""
    steps, step = [], decoder.Decoder.step
    monkeypatch.setattr(decoder.Decoder, "step", lambda *args: (steps.append(1), step(*args))[1])
    with tk.use_backend("torch"):
        assert_generates_alike(pair(name), prompt(name), 0)
    assert len(steps) == STEPS
