"""Pretrained models under `quantize`, each with its quality beside its speed."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import transformer_kernels as tk
from examples.embed_sentences import MODEL
from transformer_kernels.bench.gpu_peers import optional
from transformer_kernels.bench.inputs import main_dtype
from transformer_kernels.bench.timing import HUGGING_FACE, OURS

from .bench_pretrained import onnx_file, onnx_runtime, tokenized, transformers
from .harness.cases import heading, sentences, sizes
from .harness.comparison import UNQUANTISED, Comparison

__all__ = ["onnx_file"]  # a fixture

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LEAST_COSINE, _MOST_PERPLEXITY_RATIO = 0.99, 1.01


@heading("encoder inference in int8, all-MiniLM-L6-v2")
@sizes("size", [], [32, 1])
def bench_int8_sentence_encoder(
    compare: Comparison, request: pytest.FixtureRequest, onnx_file: Callable[[], Path], size: int
) -> None:
    """The cosines are those of each line's mean token to stock's, and the least is reported."""
    lines, origin = sentences(request.config.getoption("--text"), 128 if size == 1 else 1024)
    batches, dtype = tokenized(MODEL, lines, size, compare.device), main_dtype(compare.device)
    stock = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
    stock.to(compare.device, dtype)
    floats = tk.accelerate(copy.deepcopy(stock), skip_padding=True)
    ours = tk.quantize(copy.deepcopy(floats))
    forms: dict[str, Callable[..., Tensor]] = {
        OURS: lambda **batch: ours(**batch)[0],
        UNQUANTISED: lambda **batch: floats(**batch)[0],
        HUGGING_FACE: lambda **batch: stock(**batch)[0],
    }
    if optional("onnxscript") and optional("onnxruntime") and not compare.on_gpu:
        forms["ONNX Runtime int8"] = onnx_runtime(onnx_file(), stock.config, int8=True)

    def run(form: Callable[..., Tensor]) -> list[Tensor]:
        return [form(**batch) for batch in batches]

    def embeddings(form: Callable[..., Tensor]) -> Tensor:
        masks = [batch["attention_mask"][..., None] for batch in batches]
        return torch.cat([(x.float() * m).sum(1) for x, m in zip(run(form), masks, strict=True)])

    with torch.inference_mode():
        exact = embeddings(forms[HUGGING_FACE])
        cosines = {
            name: F.cosine_similarity(embeddings(form), exact).min().item()
            for name, form in forms.items()
            if name != HUGGING_FACE
        }
        assert cosines[OURS] >= _LEAST_COSINE
        compare(
            f"{len(lines)} lines of {origin}, batch {size}, cosine {cosines[OURS]:.4f}",
            {name: partial(run, form) for name, form in forms.items()},
            dtype,
            checked={},  # the cosines stand in for it
            memory=False,
            stock=HUGGING_FACE,
            notes={"least_cosines": cosines},
        )


@heading("reading a prompt in int8, SmolLM2-135M")
@sizes("length", [], [256])
def bench_int8_perplexity(compare: Comparison, request: pytest.FixtureRequest, length: int) -> None:
    """The lines are joined, and then cut into windows. One window is timed."""
    lines, origin = sentences(request.config.getoption("--text"), 1024)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    ids = tokenizer("\n".join(lines), return_tensors="pt").input_ids.to(compare.device)
    windows, dtype = ids.split(length, 1)[:16], main_dtype(compare.device)
    stock = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=dtype)
    floats = tk.accelerate(copy.deepcopy(stock.to(compare.device)))
    models = {OURS: tk.quantize(copy.deepcopy(floats)), UNQUANTISED: floats, HUGGING_FACE: stock}

    def perplexity(model: torch.nn.Module) -> float:
        losses = [
            F.cross_entropy(model(ids).logits[0, :-1].float(), ids[0, 1:], reduction="none")
            for ids in windows
        ]
        return torch.cat(losses).mean().exp().item()

    with torch.inference_mode():
        found = {name: perplexity(models[name]) for name in (OURS, UNQUANTISED)}
        ratio = found[OURS] / found[UNQUANTISED]
        assert ratio <= _MOST_PERPLEXITY_RATIO
        compare(
            f"{windows[0].numel()} tokens of {origin}, perplexity {ratio - 1:+.2%}",
            {name: partial(model, windows[0]) for name, model in models.items()},
            dtype,
            checked={},  # the perplexity stands in for it
            memory=False,
            stock=HUGGING_FACE,
            notes={"perplexities": found},
        )
