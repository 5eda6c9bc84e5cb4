"""Pretrained models from Hugging Face, which are downloaded on first use."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

import transformer_kernels as tk
from examples.embed_sentences import MODEL, SentenceEncoder

from .bench_training import layer_flops
from .harness.cases import main_dtype, sentences, sizes
from .harness.comparison import EAGER, OURS, Comparison
from .harness.gpu_peers import optional

transformers = pytest.importorskip("transformers")


def onnx_session(bert: Any, example: dict[str, Tensor], folder: Path) -> Any:
    """Exported, and then fused by ONNX Runtime's own optimizer for transformers."""
    import onnxruntime
    from onnxruntime.transformers import optimizer

    path, shapes = folder / "model.onnx", dict.fromkeys(example, {0: "batch", 1: "length"})  # noqa: RUF024
    torch.onnx.export(bert, (), path, kwargs=example, dynamic_shapes=shapes, verbose=False)
    config = bert.config
    optimizer.optimize_model(
        str(path), "bert", config.num_attention_heads, config.hidden_size, opt_level=0
    ).save_model_to_file(str(folder / "fused.onnx"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(folder / "fused.onnx", options)


def bench_sentence_encoder(
    compare: Comparison, request: pytest.FixtureRequest, tmp_path: Path
) -> None:
    """Batches of 32 in file order, tokenized beforehand. "torch" is its nested-tensor fast path."""
    dtype = main_dtype(compare.device)
    lines, origin = sentences(request.config.getoption("--text"), 1024 if compare.full else 128)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    bert = (
        transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
        .to(compare.device, dtype)
        .eval()
    )
    options = {
        "padding": True,
        "truncation": True,
        "return_tensors": "pt",
        "return_token_type_ids": False,
    }
    batches = [
        dict(tokenizer(lines[i : i + 32], **options).to(compare.device))
        for i in range(0, len(lines), 32)
    ]
    real = [batch["attention_mask"].bool() for batch in batches]
    ours = SentenceEncoder(bert)
    forms: dict[str, Callable[..., Tensor]] = {
        OURS: ours.token_states,
        EAGER: SentenceEncoder(bert, torch.nn).token_states,
        "Hugging Face": lambda **batch: bert(**batch)[0],
    }
    if compare.full and optional("onnxruntime") and optional("onnxscript") and not compare.on_gpu:
        session = onnx_session(bert, batches[0], tmp_path)
        forms["ONNX Runtime"] = lambda **batch: torch.from_numpy(
            session.run(None, {k: v.numpy() for k, v in batch.items()})[0]
        )

    def run(form: Callable[..., Tensor], count: int | None = None) -> list[Tensor]:
        return [form(**batch)[rows] for batch, rows in zip(batches[:count], real, strict=False)]

    with torch.inference_mode():
        compare(
            "encoder inference, all-MiniLM-L6-v2",
            f"{len(lines)} lines of {origin}",
            {name: partial(run, form) for name, form in forms.items()},
            dtype,
            flops=layer_flops(ours.encoder, sum(int(rows.sum()) for rows in real)) / 3,
            checked={name: partial(run, form, 3) for name, form in forms.items()},
            memory=False,
        )


MODELS = {
    "BERT": ("AutoModel", "google-bert/bert-base-uncased"),
    "ViT": ("AutoModel", "google/vit-base-patch16-224"),
    "GPT-2": ("AutoModelForCausalLM", "openai-community/gpt2"),
    "T5-small": ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
    "BART-large": ("AutoModelForSeq2SeqLM", "facebook/bart-large-cnn"),
}


@sizes(
    "name, work",
    [],
    [(name, "training") for name in MODELS]
    + [(name, "generate") for name in ("GPT-2", "T5-small", "BART-large")],
)
def bench_accelerate(compare: Comparison, name: str, work: str) -> None:
    dtype = main_dtype(compare.device)
    stock = (
        getattr(transformers, MODELS[name][0])
        .from_pretrained(MODELS[name][1])
        .to(compare.device, dtype)
    )
    models = {OURS: tk.accelerate(copy.deepcopy(stock)), "Hugging Face": stock}
    ids = torch.randint(
        5,
        5000,
        (1, 32 if work == "generate" else 128 if name == "BART-large" else 256),
        device=compare.device,
    )
    inputs = (
        {"pixel_values": compare.randn(1, 3, 224, 224, dtype=dtype)}
        if name == "ViT"
        else {"input_ids": ids}
    )

    def train(model: Any, drops: bool) -> Tensor:
        extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        out = model.train(drops)(**inputs, **extra)[0]
        out.square().mean().backward()
        model.zero_grad()
        return out

    def generate(model: Any, _: bool) -> Tensor:
        lengths = {"min_new_tokens": 8, "max_new_tokens": 8, "min_length": 0}
        return model.eval().generate(**inputs, num_beams=4, pad_token_id=0, **lengths)

    run = train if work == "training" else generate
    calls, checked = (
        {label: partial(run, model, drops) for label, model in models.items()}
        for drops in (True, False)
    )
    case = f"{name}, {'8 tokens, 4 beams' if work == 'generate' else 'forward + backward'}"
    compare(
        "Hugging Face models under accelerate", case, calls, dtype, checked=checked, memory=False
    )
