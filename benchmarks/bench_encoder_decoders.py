"""Fine-tuning T5-small on padded text, under `accelerate(model, skip_padding=True)` alone."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels.bench.inputs import BF16, F32, padding_mask
from transformer_kernels.bench.timing import COMPILED, EAGER, OURS

from .bench_pretrained import compiled_model
from .harness.cases import heading, sentences, sizes
from .harness.comparison import Comparison

transformers = pytest.importorskip("transformers")

T5_SMALL = "google-t5/t5-small"
_IGNORED = -100


def captions(path: Path | None) -> tuple[dict[str, Tensor], str]:
    """32 lines as the sources, and the next 32 as their targets."""
    lines, origin = sentences(path, 64)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5_SMALL)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    pairs = zip(lines[:32], lines[32:], strict=True)
    return dict(collate([tokenizer(line, text_target=target) for line, target in pairs])), origin


def drawn(batch: int, source: int, target: int) -> dict[str, Tensor]:
    """Random tokens. Lengths run evenly from 1/7 of the longest to all of it."""
    ids, labels = (torch.randint(2, 32000, (batch, length)) for length in (source, target))
    padding, ignored = (
        padding_mask(torch.linspace(length // 7, length, batch), length)
        for length in (source, target)
    )
    return {
        "input_ids": ids.masked_fill(padding, 0),
        "attention_mask": (~padding).long(),
        "labels": labels.masked_fill(ignored, _IGNORED),
    }


def product_flops(model: Any, sources: int, targets: int) -> int:
    """Six operations a weight and token. Cross attention's keys and values are the source's."""
    flops = 0
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            is_across = name.endswith(("EncDecAttention.k", "EncDecAttention.v"))
            tokens = sources if is_across or name.startswith("encoder") else targets
            flops += 6 * module.weight.numel() * tokens
    return flops


def compare_steps(
    compare: Comparison, stock: Any, batch: dict[str, Tensor], dtype: torch.dtype, case: str
) -> None:
    """Forward and backward, with dropout. As in `Trainer`, bfloat16 is autocast."""
    stock = stock.to(compare.device)
    batch = {name: tensor.to(compare.device) for name, tensor in batch.items()}
    models = {OURS: tk.accelerate(copy.deepcopy(stock), skip_padding=True), EAGER: stock}
    checked = list(models)
    if compare.compiles and compare.full:
        models[COMPILED] = compiled_model(stock)

    def step(model: Any, drops: bool) -> tuple[Tensor, Tensor]:
        if model.training != drops:
            model.train(drops)
        with torch.autocast(compare.device.type, dtype, enabled=dtype is not F32):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        grad = model.decoder.block[-1].layer[-1].DenseReluDense.wo.weight.grad
        model.zero_grad()
        return loss, grad

    is_real = batch["attention_mask"].bool(), batch["labels"] != _IGNORED
    sources, targets = (int(mask.sum()) for mask in is_real)
    share = (sources + targets) / sum(mask.numel() for mask in is_real)
    (count, source), target = is_real[0].shape, is_real[1].size(1)
    compare(
        f"{case}, {count} x {source} to {target}, {share:.0%} tokens",
        {name: partial(step, model, True) for name, model in models.items()},
        dtype,
        flops=product_flops(stock, sources, targets),
        checked={name: partial(step, models[name], False) for name in checked},
        stock=EAGER,
    )


@heading("fine-tuning an encoder-decoder, forward + backward")
@sizes("dtype", [], [F32, BF16])
def bench_pretrained_t5(
    compare: Comparison, request: pytest.FixtureRequest, dtype: torch.dtype
) -> None:
    if compare.on_gpu:
        pytest.skip("bench_random_t5 has a GPU's sizes, and needs no download")
    batch, origin = captions(request.config.getoption("--text"))
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5_SMALL)
    compare_steps(compare, stock, batch, dtype, f"T5-small, {origin}")


@heading("fine-tuning an encoder-decoder, forward + backward")
@sizes("shape, dtype", [((32, 512, 128), BF16)], [((32, 32, 32), BF16), ((32, 512, 128), F32)])
def bench_random_t5(compare: Comparison, shape: tuple[int, int, int], dtype: torch.dtype) -> None:
    """The default config is T5-small's."""
    if not compare.on_gpu:
        pytest.skip("needs a GPU")
    config = transformers.T5Config(decoder_start_token_id=0)
    stock = transformers.AutoModelForSeq2SeqLM.from_config(config)
    compare_steps(compare, stock, drawn(*shape), dtype, "T5-small, random weights")
