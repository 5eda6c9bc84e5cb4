"""Small random models by default; TK_PRETRAINED=1 downloads and checks the real ones."""

import copy
import os
import pickle

import pytest
import torch

import transformer_kernels as tk

from ..support.backends import operators_run

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("attention_at_any_size")

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
# name: (auto class, pretrained model, options of the small one)
MODELS = {
    "bert": ("AutoModel", "google-bert/bert-base-uncased", {"intermediate_size": 64}),
    "vit": ("AutoModel", "google/vit-base-patch16-224", {"image_size": 32}),
    "gpt2": ("AutoModelForCausalLM", "openai-community/gpt2", {}),
    "llama": ("AutoModelForCausalLM", None, {"num_key_value_heads": 2, "intermediate_size": 64}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        "google-t5/t5-small",
        # Among many ReLUs, rounding flips one, and that alone moves the gradient by 0.3%.
        {"decoder_start_token_id": 0, "num_decoder_layers": 2, "d_ff": 64},
    ),
    "bart": ("AutoModelForSeq2SeqLM", "facebook/bart-large-cnn", DECODER),
}


def load(name):
    auto, pretrained, options = MODELS[name]
    if pretrained and os.environ.get("TK_PRETRAINED") == "1":
        return getattr(transformers, auto).from_pretrained(pretrained).eval()
    config = transformers.AutoConfig.for_model(name, vocab_size=99, **options)
    config.update(SMALL | {"head_dim": 8} if name == "llama" else SMALL)
    return getattr(transformers, auto).from_config(config).eval()


def inputs_for(model, padded):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, *[model.config.image_size] * 2)}
    mask = torch.ones(2, 11, dtype=torch.int64)
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    if padded:
        mask[1, slice(4) if is_decoder else slice(7, None)] = 0
    return {"input_ids": torch.randint(5, 99, (2, 11)), "attention_mask": mask}


@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_generation(name):
    theirs = load(name)
    ours = tk.accelerate(copy.deepcopy(theirs))
    assert ours.config._attn_implementation == "sdpa"
    models = (ours, theirs, copy.deepcopy(theirs).double())
    for padded in (False, True):
        inputs = inputs_for(theirs, padded)
        extra = (
            {"decoder_input_ids": inputs["input_ids"][:, :6]}
            if theirs.config.is_encoder_decoder
            else {}
        )
        outputs = [model(**inputs, **extra)[0] for model in models]
        with operators_run() as operators:
            ours(**inputs, **extra)
        assert "transformer_kernels::attention_forward" in operators
        upstream = torch.randn_like(outputs[0])
        grads = []
        for model, out in zip(models, outputs, strict=True):
            parts = torch.autograd.grad(out, list(model.parameters()), upstream, allow_unused=True)
            grads.append(torch.cat([part.flatten().float() for part in parts if part is not None]))
        # On random tokens, pretrained BART's own float32 gradient is 0.3% off.
        for found, plain, exact in (outputs, grads):
            assert (found - exact).norm() < max(1e-4 * exact.norm(), 2 * (plain - exact).norm())
        if theirs.can_generate():
            for beams in (1, 3):
                options = {
                    "max_new_tokens": 6,
                    "min_length": 0,
                    "num_beams": beams,
                    "pad_token_id": 0,
                }
                assert torch.equal(*(m.generate(**inputs, **options) for m in (ours, theirs)))


def test_eager_attention_stays_and_returns_its_weights(capsys):
    theirs = load("bert")
    theirs.set_attn_implementation("eager")
    ours, inputs = tk.accelerate(copy.deepcopy(theirs), verbose=True), inputs_for(theirs, True)
    assert 'BertSelfAttention: it is "eager"' in capsys.readouterr().err
    found, expected = (m(**inputs, output_attentions=True).attentions for m in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_continuous_batching():
    theirs, tokens = load("llama"), []
    for model in (tk.accelerate(copy.deepcopy(theirs)), theirs):
        generation = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        results = model.generate_batch(
            [[5, 6, 7], [8, 9]], generation, continuous_batching_config=batching, progress_bar=False
        )
        tokens.append([results[name].generated_tokens for name in sorted(results)])
    assert tokens[0] == tokens[1]
    assert [len(row) for row in tokens[0]] == [3, 3]


def test_a_config_with_output_attentions_is_saved(tmp_path):
    model = load("bert")
    model.set_attn_implementation("eager")
    model.config.output_attentions = True
    tk.accelerate(model).save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).output_attentions


def test_a_shared_config_and_its_other_model_stay():
    one = load("bert")
    other, before = type(one)(one.config), copy.deepcopy(vars(one.config))
    tk.accelerate(one)
    assert vars(other.config) == before
    with operators_run() as operators:
        other(**inputs_for(other, padded=True))
    assert not any(name.startswith("transformer_kernels") for name in operators)


@pytest.mark.parametrize("name", ["bert", "llama", "gpt2"])
def test_a_pickle_needs_only_transformers(name):
    theirs = load(name)
    stored, inputs = pickle.dumps(tk.accelerate(copy.deepcopy(theirs))), inputs_for(theirs, True)
    assert b"transformer_kernels" not in stored
    assert torch.equal(pickle.loads(stored)(**inputs)[0], theirs(**inputs)[0])


def test_our_attention_cannot_be_asked_for_by_name():
    config = tk.accelerate(load("llama")).config
    with pytest.raises(ValueError, match="transformer_kernels"):
        transformers.AutoModel.from_config(config, attn_implementation="transformer_kernels")


def test_compile_in_one_graph():
    theirs = load("llama")
    ours = torch.compile(tk.accelerate(copy.deepcopy(theirs)), fullgraph=True, backend="eager")
    inputs = inputs_for(theirs, padded=True)
    torch.testing.assert_close(ours(**inputs).logits, theirs(**inputs).logits)
