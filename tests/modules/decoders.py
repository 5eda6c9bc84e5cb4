"""Tiny Hugging Face decoders."""

from functools import partial

from . import encoders

SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
QWEN = SLIDING | {"use_sliding_window": True}
GEMMA = SLIDING | {"head_dim": 16, "query_pre_attn_scalar": 4}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0 + index / 4 for index in range(6)],
    "long_factor": [2.0 + index for index in range(6)],
}
OPTIONS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 16},
    "smollm3": QWEN | {"no_rope_layers": [1, 0]},
    "phi3": {"sliding_window": 4, "hidden_size": 64, "rope_parameters": LONG_ROPE},
    "gemma": {"head_dim": 16},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3_text": GEMMA,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
NAMES = list(OPTIONS)
COMMON = {"num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}

batch_for = partial(encoders.batch_for, "text")


def pair(name, auto="AutoModelForCausalLM", skip_padding=False, **options):
    """An accelerated model, and its stock original."""
    grouped = {} if name == "gpt2" else {"num_key_value_heads": 2}
    return encoders.pair(name, auto, skip_padding, **COMMON | grouped | OPTIONS[name] | options)


def by_layers(model, *args, **options):
    """`generate` without the replayed step, so that each token runs the layers on the cache."""
    return type(model).generate(model, *args, **options)


def cache_keyword(outputs):
    """Releases differ in its name."""
    return {name: value for name, value in outputs.items() if name in ("cache", "past_key_values")}


def cache_of(outputs):
    return next(iter(cache_keyword(outputs).values()), None)
