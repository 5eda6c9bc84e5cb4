"""Decoders that are kept between calls, and on a GPU their graphs.

Without a GPU, decoders are kept as if there were one, and run their steps from the public ops.
"""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.ops import decoder, kept_decoders
from transformer_kernels.seq2seq import Seq2SeqTransformer

from ..modules import test_generation as common
from ..modules.comparison import randomized
from ..modules.encoders import assert_close
from ..modules.test_generation import assert_generates_alike, generate

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
needs_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    monkeypatch.setattr(kept_decoders, "_kept", [])
    if not HAS_GPU:
        create = decoder.Decoder.__init__

        def create_with_graph(self, *args):
            create(self, *args)
            self._graph = decoder.Graph(self.input.device)

        monkeypatch.setattr(decoder.Decoder, "__init__", create_with_graph)
        monkeypatch.setattr(decoder.Graph, "run", lambda self, step: step())
        monkeypatch.setattr(kept_decoders, "is_worth_keeping", lambda like: True)
        monkeypatch.setattr(torch.cuda, "current_stream", mock.MagicMock())
        card = mock.Mock(total_memory=2**30)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    return kept_decoders._kept


def pair(name):
    return [model.to(DEVICE) for model in common.pair(name)]


def prompt(name):
    return {key: value.to(DEVICE) for key, value in common.prompt(name).items()}


def decoders_in(kept):
    return [entry.decoder for entry in kept]


@pytest.mark.parametrize("name", common.NAMES if HAS_GPU else ["gemma3_text", "t5"])
def test_a_kept_decoder_serves_other_prompts(name, kept):
    models = pair(name)
    assert_generates_alike(models, prompt(name))
    first = decoders_in(kept)
    assert_generates_alike(models, {key: value.flip(0) for key, value in prompt(name).items()})
    assert len(first) == 1 and decoders_in(kept) == first


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_beams_and_sampling(name):
    models, batch = pair(name), prompt(name)
    for options in ({"num_beams": 3}, {"num_beams": 3}, {"do_sample": True}):
        assert_generates_alike(models, batch, **options)


def test_a_kept_decoder_never_reads_stale_weights(kept):
    models, batch = pair("gemma"), prompt("gemma")
    before, _ = assert_generates_alike(models, batch)
    for model in models:  # Gemma's gain is computed from the first of these
        model.model.layers[1].input_layernorm.weight.data.mul_(-1)
        model.model.layers[1].self_attn.v_proj.weight.data.mul_(2)
    after, _ = assert_generates_alike(models, batch)
    assert len(kept) == 1 and not torch.allclose(before.logits[-1], after.logits[-1], atol=1e-2)
    for model in models:
        weight = model.model.layers[0].mlp.down_proj.weight
        weight.data = weight.data.flip(0)
    assert_generates_alike(models, batch)
    for model in models:
        model.model.layers[0].self_attn.scaling *= 2
    assert_generates_alike(models, batch)
    with torch.inference_mode():
        assert_generates_alike(models, batch)
    assert len(kept) == 4


def test_a_quantised_model_does_not_take_its_float_decoder(kept):
    model, batch = pair("llama")[0], prompt("llama")
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [5 + len(ids)]}
    generate(model, batch)
    expected = torch.stack(generate(tk.quantize(model), batch, use_cache=False, **forced).logits)
    for _ in range(2):
        found = torch.stack(generate(model, batch, **forced).logits)
        assert len(kept) == 2 and (found - expected).norm() < 0.01 * expected.norm()


def test_what_is_kept_is_bounded_and_goes_with_its_model(kept, monkeypatch):
    monkeypatch.setattr(kept_decoders, "MOST_DECODERS", 2)
    ours, batch = pair("llama")[0], prompt("llama")
    for rows in (1, 2, 3):
        generate(ours, {key: value[:rows] for key, value in batch.items()})
    assert [each.sizes.rows for each in decoders_in(kept)] == [2, 3]
    tk.restore(ours)
    assert not kept
    generate(tk.accelerate(ours), batch)
    assert len(kept) == 1
    del ours
    gc.collect()
    assert not kept
    monkeypatch.setattr(kept_decoders, "MOST_OF_THE_MEMORY", 1e-9)
    ours = pair("llama")[0]
    generate(ours, batch)
    assert not kept


def test_threads_generate_while_others_sample(kept):
    ours, theirs = pair("llama")
    batches = [
        {key: value[: 1 + n % 3] for key, value in prompt("llama").items()} for n in range(6)
    ]
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": True, "top_k": 1}
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda batch: ours.generate(**batch, **options), batches))
    assert kept
    assert_close(found, [theirs.generate(**batch, **options) for batch in batches])


@pytest.mark.parametrize("beams", [1, 3])
def test_seq2seq_keeps_its_decoder(beams, kept):
    model = randomized(Seq2SeqTransformer(40, 40, 32, 2, 2, 48)).eval().to(DEVICE)
    for _ in range(3):
        source = torch.randint(3, 40, (4, 6), device=DEVICE)
        source[1, 3:] = 0
        expected = model.generate(source, 9, num_beams=beams, use_cache=False)
        assert torch.equal(model.generate(source, 9, num_beams=beams), expected)
        assert len(kept) == 1
        model.decoder.layers[0].norm2.bias.data.add_(1)
        model.output.weight.data.neg_()


@needs_a_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_graphs_are_as_accurate_as_stock(dtype, kept):
    (ours, theirs), batch = pair("llama"), prompt("llama")
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [5 + len(ids)]}
    exact = torch.stack(generate(theirs, batch, **forced).logits)
    found = [torch.stack(generate(m.to(dtype), batch, **forced).logits) for m in (ours, theirs)]
    assert kept[0].decoder._graph.graph is not None
    assert (found[0] - exact).norm() <= 2 * (found[1] - exact).norm() < 0.2 * exact.norm()
