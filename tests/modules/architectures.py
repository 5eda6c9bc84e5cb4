"""Builds a tiny model of a transformers architecture, and runs it in the ways that users do."""

import contextlib

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, LENGTH, MOST_PARAMETERS = 128, 24, 30_000_000
HEADS = {
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
AUTO_CLASSES = dict.fromkeys(modeling_auto.MODEL_MAPPING_NAMES, "AutoModel") | {
    name: auto for auto, names in HEADS.items() for name in names
}
del AUTO_CLASSES["vits"]  # with random weights it predicts hours of speech

# Each value, and the config fields that get it.
SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim word_embed_proj_dim "
    "image_size intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp",
    16: "kv_lora_rank q_lora_rank index_head_dim",
    8: "head_dim d_kv global_head_dim kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim "
    "hidden_size_per_layer_input patch_size mamba_chunk_size chunk_size mamba_d_state "
    "state_size ssm_state_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts rotary_dim "
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers depth",
    2: "num_key_value_heads num_experts_per_tok index_n_heads",
    1: "n_group topk_group first_k_dense_replace",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
SMALL = {field: size for size, fields in SIZES.items() for field in fields.split()}
# Options that are off or out of reach in a tiny model, and that change what attention computes.
UNUSUAL = {
    "num_kv_shared_layers": 2,
    "sliding_window": 6,
    "use_sliding_window": True,
    "max_window_layers": 2,
    "attention_chunk_size": 8,
    "local_attention": 8,
    "index_topk": 5,
    "attention_bias": True,
    "clip_qkv": 0.5,
    "scale_attn_by_inverse_layer_idx": True,
    "use_qk_norm": True,
    "qk_layernorm": True,
    "alibi": True,
}


def _shrunk(config, values):
    """The arguments for a small config of the same class."""
    arguments = {}
    for field, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            arguments[field] = {"model_type": value.model_type} | _shrunk(value, values)
        elif field in values and not isinstance(value, (list, tuple, dict)):
            arguments[field] = values[field]
        elif field.endswith("_token_id") and isinstance(value, int):
            arguments[field] = min(value, 3)
    if "kv_lora_rank" in arguments:  # latent attention has no shared heads
        arguments["num_key_value_heads"] = SMALL["num_attention_heads"]
    if len(kinds := sorted(set(getattr(config, "layer_types", None) or ()), reverse=True)) == 2:
        arguments["layer_types"] = kinds * 2
    return arguments


def build(name):
    """With the unusual options if the stock model runs with them. None if it cannot be shrunk."""
    auto = getattr(transformers, AUTO_CLASSES[name])
    for values in (SMALL | UNUSUAL, SMALL, SMALL | {"num_key_value_heads": 4}):
        with contextlib.suppress(Exception):
            default = transformers.AutoConfig.for_model(name)
            config = type(default)(**_shrunk(default, values))
            with torch.device("meta"):
                if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
                    return None
            model = auto.from_config(config).eval()
            with torch.no_grad():
                for parameter in model.parameters():  # fresh attention is nearly uniform
                    parameter += 0.1 * torch.randn_like(parameter)
                if plain(model).isfinite().all():
                    return model
    return None


def _inputs(model, hidden=slice(0)):
    torch.manual_seed(1)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    ids, mask = torch.randint(5, VOCABULARY, (2, LENGTH)), torch.ones(2, LENGTH, dtype=torch.int64)
    mask[1, hidden] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _forward(model, inputs, **options):
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = inputs["input_ids"][:, :7]
    return model(**inputs, **options)[0]


def plain(model):
    return _forward(model, _inputs(model))


def left_padded(model):
    return _forward(model, _inputs(model, slice(9)))


def right_padded(model):
    return _forward(model, _inputs(model, slice(15, None)))


def last_logits(model):
    return _forward(model, _inputs(model), logits_to_keep=5)


def _generated(model, inputs, **options):
    options |= {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 0
    out = model.generate(**inputs, return_dict_in_generate=True, output_logits=True, **options)
    return torch.stack(out.logits)


def cached(model):
    return _generated(model, _inputs(model, slice(9)))


def static_cache(model):
    return _generated(model, _inputs(model, slice(9)), cache_implementation="static")


def prompt_lookup(model):
    ids = _inputs(model)["input_ids"][:1, :8].repeat(1, 3)
    return _generated(model, {"input_ids": ids}, prompt_lookup_num_tokens=3)


USES = (plain, left_padded, right_padded, last_logits, cached, static_cache, prompt_lookup)


def stock_results(model):
    """The result of each use that the stock model supports."""
    results = {}
    for use in USES:
        with contextlib.suppress(Exception):
            results[use] = use(model)
    return results
