"""Small random Hugging Face models that take `labels`, and a batch for each."""

import torch
import transformers

CLASSES = 1501
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
SMALL |= {"vocab_size": CLASSES, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = SMALL | {"intermediate_size": 32}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
CAPPED = DECODER | {"final_logit_softcapping": 1.5}
BOTH = SMALL | {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
BOTH |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
CAUSAL, MASKED, SEQ2SEQ = "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSeq2SeqLM"
MODELS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3", "smollm3"), (CAUSAL, DECODER)),
    **dict.fromkeys(("gemma2", "gemma3_text"), (CAUSAL, CAPPED)),
    "gpt2": (CAUSAL, SMALL),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet", "modernbert"), (MASKED, ENCODER)),
    "distilbert": (MASKED, SMALL | {"hidden_dim": 32}),
    "t5": (SEQ2SEQ, SMALL | {"decoder_start_token_id": 1, "num_decoder_layers": 1, "d_ff": 32}),
    "bart": (SEQ2SEQ, BOTH),
    "marian": (SEQ2SEQ, BOTH | {"decoder_vocab_size": CLASSES}),
    "whisper": ("AutoModelForSpeechSeq2Seq", BOTH | {"max_source_positions": 8}),
}


def build(name):
    auto, options = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **options)
    model = getattr(transformers, auto).from_config(config).eval()
    with torch.no_grad():  # logits far from zero, and biases that matter
        for tensor in model.get_output_embeddings().parameters():
            tensor.normal_(0, 0.2)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
    return model


def batch(model):
    ids = torch.randint(3, CLASSES, (4, 12))
    labels = ids.roll(1, 0).masked_fill(torch.rand(4, 12) < 0.3, -100)
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(4, 80, 16), "labels": labels}
    return {"input_ids": ids, "labels": labels}
