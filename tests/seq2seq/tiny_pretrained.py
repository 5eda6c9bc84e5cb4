"""Small Hugging Face encoder-decoders with their tokenizers, made without a download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from transformer_kernels.seq2seq import text

PAIRS = text.noisy_copy_pairs(200)
_SIZES = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "max_position_embeddings": 64,
    "init_std": 0.3,
}
_IDS = {"pad_token_id": 1, "eos_token_id": 2}


def _tokenizer(template):
    words = {word for pair in PAIRS for word in pair.source.text.split()} | {"copy:", "short:"}
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in sorted(words))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = [("<s>", 0), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=64, **names
    )


def save(family, folder):
    """T5 starts with its padding token, and BART with its end token. Pegasus is not fused."""
    tokenizer = _tokenizer("<s> $A </s>" if family == "bart" else "$A </s>")
    options = _IDS | {"vocab_size": len(tokenizer) + 3}
    if family == "t5":
        tasks = {"summarization": {"prefix": "short: ", "max_length": 20}}
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
        options |= sizes | {"decoder_start_token_id": 1, "task_specific_params": tasks}
    else:
        options |= _SIZES | {"decoder_start_token_id": 2 if family == "bart" else 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    model.generation_config.forced_eos_token_id = None
    if family == "bart":
        model.final_logits_bias.normal_()
        model.generation_config.update(
            num_beams=3, min_length=5, no_repeat_ngram_size=2, forced_bos_token_id=0
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def load_stock(folder):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager")
    return model, transformers.AutoTokenizer.from_pretrained(folder)
