"""`generate` on Hugging Face models, through the one line.

A CPU runs the pretrained models, which are downloaded on first use. A GPU runs models of the same
shapes with random weights, so that it needs no network.
"""

import copy
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels.bench.gpu_peers import optional
from transformer_kernels.bench.timing import HUGGING_FACE, OURS

from .bench_pretrained import chosen_dtype
from .bench_seq2seq import stack  # noqa: F401 (a fixture)
from .harness import ctranslate2_process, llama_cpp
from .harness.cases import heading, sizes
from .harness.comparison import Comparison

transformers = pytest.importorskip("transformers")

PROMPT_LENGTH, NEW_TOKENS = 20, 48
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
MODELS = {
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", SMOL),
    "T5-small": ("google-t5/t5-small", "t5", {"decoder_start_token_id": 0}),
}
_UNUSED_TOKEN = 10  # ends a sequence in name only, so that every contender does equal work


def load(name: str, compare: Comparison, dtype: torch.dtype) -> Any:
    path, family, shape = MODELS[name]
    auto = getattr(transformers, f"AutoModelFor{'Seq2SeqLM' if family == 't5' else 'CausalLM'}")
    if not compare.on_gpu:
        return auto.from_pretrained(path, dtype=dtype)
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=True, **shape)
    with compare.device:
        return auto.from_config(config, dtype=dtype).eval()


def ctranslate2(name: str, model: Any, folder: Path, opened: ExitStack, compute_type: str) -> Any:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(MODELS[name][0]).convert(str(folder), force=True)
    ids, is_decoder = [*map(str, range(model.config.vocab_size))], name != "T5-small"
    for path in folder.glob("*vocabulary.json"):
        path.write_text(json.dumps(ids))
    config = json.loads((folder / "config.json").read_text())
    config.update(bos_token="0", eos_token=str(_UNUSED_TOKEN), unk_token="2")
    (folder / "config.json").write_text(json.dumps(config | {"decoder_start_token": "0"}))
    run = opened.enter_context(
        ctranslate2_process.translator(folder, torch.get_num_threads(), compute_type, is_decoder)
    )
    options = {"min_decoding_length": NEW_TOKENS, "max_decoding_length": NEW_TOKENS}
    if is_decoder:
        options = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS}
        options["include_prompt_in_result"] = False
    return lambda prompt: torch.tensor(run(prompt.tolist(), beam_size=1, **options))


def generate(model: Any, prompt: Tensor) -> Tensor:
    options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "do_sample": False}
    out = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    assert out.size(1) == NEW_TOKENS + (1 if model.config.is_encoder_decoder else PROMPT_LENGTH)
    return out[:, -NEW_TOKENS:]


@torch.no_grad()
def agreement(model: Any, prompt: Tensor, tokens: Tensor) -> Tensor:
    """Rounding may break a tie either way, and the texts then part. So this gives the mean
    probability of each token, over that of the stock model's best after the same earlier ones."""
    tokens = tokens.to(prompt.device)
    if model.config.is_encoder_decoder:
        logits = model(prompt, labels=tokens.contiguous()).logits
    else:
        logits = model(torch.cat((prompt, tokens[:, :-1]), 1)).logits[:, -NEW_TOKENS:]
    chosen = logits.gather(2, tokens[..., None])[..., 0]
    return (chosen.float() - logits.amax(2)).exp().mean()


def weights_of_a_step(model: Any) -> int:
    once = ("embed_tokens", "EncDecAttention.k", "EncDecAttention.v")
    named = model.get_decoder().named_parameters()
    layers = sum(weight.numel() for name, weight in named if not any(n in name for n in once))
    return layers + model.lm_head.weight.numel()


CASES = [
    (name, batch, kind) for name in MODELS for batch in (1, 8) for kind in (None, "other", "int8")
]


@heading("generate, {name}")
@sizes("name, batch, kind", CASES[:1], CASES[1:])
def bench_generate(
    compare: Comparison,
    stack: ExitStack,  # noqa: F811
    tmp_path: Path,
    name: str,
    batch: int,
    kind: str | None,
) -> None:
    """Greedy. In int8, Hugging Face runs the float model."""
    is_int8 = kind == "int8"
    dtype = torch.bfloat16 if is_int8 else chosen_dtype(compare, kind)
    stock = load(name, compare, dtype)
    ours = tk.accelerate(copy.deepcopy(stock))
    if is_int8:
        tk.quantize(ours)
    prompt = torch.randint(100, 5000, (batch, PROMPT_LENGTH), device=compare.device)
    calls = {OURS: partial(generate, ours, prompt), HUGGING_FACE: partial(generate, stock, prompt)}
    if compare.full and optional("ctranslate2") and not compare.on_gpu:
        compute_type = "int8" if is_int8 else "float32"  # it has no bfloat16 on a CPU
        peer = ctranslate2(name, stock, tmp_path, stack, compute_type)
        calls[f"CTranslate2 {compute_type}"] = partial(peer, prompt)
    if is_int8 and name != "T5-small" and llama_cpp.is_installed() and not compare.on_gpu:
        peer = stack.enter_context(llama_cpp.generator(stock, tmp_path, batch, NEW_TOKENS))
        calls["llama.cpp Q8_0"] = partial(peer, prompt)
    # CTranslate2's int8 is coarser than ours, and may fall outside the tolerance.
    checked = [each for each in calls if not each.endswith("int8")]
    weights = weights_of_a_step(stock)
    compare(
        f"batch {batch}, {NEW_TOKENS} tokens{', int8' * is_int8}",
        calls,
        dtype,
        flops=2 * batch * weights * NEW_TOKENS,
        bytes_moved=weights * (1 if is_int8 else dtype.itemsize),
        passes=NEW_TOKENS,
        checked={n: lambda n=n: agreement(stock, prompt, calls[n]()) for n in checked},  # type: ignore[misc]
        memory=False,
        stock=HUGGING_FACE,
    )
