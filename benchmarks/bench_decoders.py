"""Fine-tuning Llama-like models in bfloat16, under `accelerate(model, skip_padding=True)` alone."""

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels.bench.gpu_peers import optional
from transformer_kernels.bench.inputs import BF16, padding_mask
from transformer_kernels.bench.timing import COMPILED, EAGER, OURS
from transformer_kernels.memory import peak_bytes

from .bench_pretrained import compiled_model
from .harness.cases import heading, sentences, sizes
from .harness.comparison import Comparison

transformers = pytest.importorskip("transformers")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
LIGER = "Liger"

Context = Callable[[], contextlib.AbstractContextManager[Any]]


def with_lora(model: Any) -> Any:
    """PEFT keeps the adapters in float32. Each copy of a model gets the same ones."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def apply_liger(model: Any) -> Context:
    """Liger also patches Llama's module, which would change the other contenders.

    So those patches hold only in the context that this returns.
    """
    names = vars(transformers.models.llama.modeling_llama)
    before = dict(names)
    optional("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
    patches = {name: names[name] for name in before if names[name] is not before[name]}
    names.update(before)
    return partial(mock.patch.multiple, transformers.models.llama.modeling_llama, **patches)


def compare_steps(
    compare: Comparison, stock: Any, ids: Tensor, mask: Tensor, tuning: str, case: str
) -> None:
    """Forward and backward. The memory is that beyond the weights and their gradients."""
    models = {OURS: copy.deepcopy(stock), EAGER: stock}
    contexts: dict[str, Context] = {}
    if compare.on_gpu and optional("liger_kernel"):
        models[LIGER] = copy.deepcopy(stock)
        contexts[LIGER] = apply_liger(models[LIGER])
    if tuning == "LoRA":
        models = {name: with_lora(model) for name, model in models.items()}
    tk.accelerate(models[OURS].train(), skip_padding=True)
    labels = ids.masked_fill(mask == 0, -100)

    def accumulate(name: str) -> Tensor:
        with contexts.get(name, contextlib.nullcontext)():
            loss = models[name](ids, attention_mask=mask, labels=labels, use_cache=False).loss
            loss.backward()
        return loss

    def step(name: str) -> None:
        accumulate(name)
        models[name].zero_grad()

    results, peaks = {}, {}
    for name, model in models.items():
        for module in model.train().modules():
            module.training = not isinstance(module, torch.nn.Dropout)
        loss, last = accumulate(name), [p for p in model.parameters() if p.requires_grad][-1]
        results[name] = loss.detach(), last.grad.clone()
        model.train()
        peaks[name] = peak_bytes(partial(accumulate, name), compare.device)
        model.zero_grad()

    if compare.compiles and not compare.on_gpu:
        models[COMPILED] = compiled_model(models[EAGER])

    # Two operations a weight in each product: forward, to the input and, in full, to the weight.
    weights = sum(m.weight.numel() for m in stock.modules() if isinstance(m, torch.nn.Linear))
    compare(
        f"{case}, {tuning}, {len(ids)} x {ids.size(1)}, {mask.float().mean():.0%} tokens",
        {name: partial(step, name) for name in models},
        BF16,
        flops=(6 if tuning == "full" else 4) * weights * int(mask.sum()),
        checked={name: partial(results.get, name) for name in results},
        memory=False,
        notes={"peak_bytes": peaks},
    )


@heading("fine-tuning a decoder, forward + backward")
@sizes("tuning", [], ["full", "LoRA"])
def bench_pretrained_smollm(
    compare: Comparison, request: pytest.FixtureRequest, tuning: str
) -> None:
    lines, origin = sentences(request.config.getoption("--text"), 32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="right")
    batch = tokenizer(lines, padding=True, return_tensors="pt").to(compare.device)
    stock = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=BF16)
    stock, case = stock.to(compare.device), f"SmolLM2-135M, {origin}"
    compare_steps(compare, stock, batch["input_ids"], batch["attention_mask"], tuning, case)


@heading("fine-tuning a decoder, forward + backward")
@sizes(
    "tuning, padding",
    [("full", "padded")],
    [("full", "unpadded"), ("LoRA", "padded"), ("LoRA", "unpadded")],
)
def bench_llama_1b(compare: Comparison, tuning: str, padding: str) -> None:
    """With random weights and tokens. Padded lengths run evenly from 1/7 of the longest to all."""
    if not compare.on_gpu:
        pytest.skip("needs a GPU")
    batch, length = 16, 512
    with compare.device:
        config = transformers.LlamaConfig(**LLAMA_1B)
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
        ids = torch.randint(config.vocab_size, (batch, length))
        lengths = torch.linspace(length // 7 if padding == "padded" else length, length, batch)
    mask = (~padding_mask(lengths, length)).long()
    compare_steps(compare, stock, ids, mask, tuning, "Llama 1B")
