"""Pretrained models from Hugging Face, which are downloaded on first use."""

import copy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

import transformer_kernels as tk
from examples.embed_sentences import MODEL
from transformer_kernels.bench.gpu_peers import optional
from transformer_kernels.bench.inputs import BF16, F32, main_dtype
from transformer_kernels.bench.timing import COMPILED, HUGGING_FACE, OURS

from .bench_training import layer_flops
from .harness.cases import heading, sentences, sizes
from .harness.comparison import Comparison, compiled_by_layer

transformers = pytest.importorskip("transformers")


def tokenized(
    name: str, lines: list[str], size: int, device: torch.device
) -> list[dict[str, Tensor]]:
    """Batches in file order."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": True, "truncation": True, "return_token_type_ids": False}
    return [
        dict(tokenizer(lines[i : i + size], return_tensors="pt", **options).to(device))
        for i in range(0, len(lines), size)
    ]


@pytest.fixture(scope="module")
def onnx_file(tmp_path_factory: pytest.TempPathFactory) -> Callable[[], Path]:
    """Exports the sentence encoder when it is first called."""

    @cache
    def export() -> Path:
        bert = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
        (example,) = tokenized(MODEL, ["a dog runs", "cats"], 2, torch.device("cpu"))
        path = tmp_path_factory.mktemp("onnx") / "model.onnx"
        shapes = dict.fromkeys(example, {0: "batch", 1: "length"})  # noqa: RUF024
        torch.onnx.export(bert, (), path, kwargs=example, dynamic_shapes=shapes, verbose=False)
        return path

    return export


def onnx_runtime(path: Path, config: Any, int8: bool = False) -> Callable[..., Tensor]:
    """Fused by ONNX Runtime's own optimizer for transformers, and on request quantised by it."""
    import onnxruntime
    from onnxruntime.transformers import optimizer

    fused = str(path.with_name("fused.onnx"))
    sizes = (config.num_attention_heads, config.hidden_size)
    optimizer.optimize_model(str(path), "bert", *sizes, opt_level=0).save_model_to_file(fused)
    if int8:
        from onnxruntime.quantization import quantize_dynamic

        floats = {"DefaultTensorType": 1}  # shape inference does not know the fused operators
        quantize_dynamic(fused, fused, per_channel=True, extra_options=floats)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(fused, options)
    return lambda **batch: torch.from_numpy(session.run(None, as_arrays(batch))[0])


def open_vino(path: Path, dtype: torch.dtype) -> Callable[..., Tensor]:
    import openvino

    options = {
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == BF16 else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = openvino.Core().compile_model(path, "CPU", options)
    return lambda **batch: torch.from_numpy(model(as_arrays(batch))[0])


def as_arrays(batch: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in batch.items()}


@heading("encoder inference, all-MiniLM-L6-v2")
@sizes("size, dtype", [(32, None)], [(1, None), (32, "other"), (1, "other")])
def bench_sentence_encoder(
    compare: Comparison,
    request: pytest.FixtureRequest,
    onnx_file: Callable[[], Path],
    size: int,
    dtype: Any,
) -> None:
    """ONNX Runtime has no bfloat16 on a CPU, and runs in float32 there too."""
    dtype = chosen_dtype(compare, dtype)
    count = 128 if size == 1 or not compare.full else 1024
    lines, origin = sentences(request.config.getoption("--text"), count)
    batches = tokenized(MODEL, lines, size, compare.device)
    real = [batch["attention_mask"].bool() for batch in batches]
    stock = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
    stock.to(compare.device, dtype)
    ours = tk.accelerate(copy.deepcopy(stock), skip_padding=True)
    forms: dict[str, Callable[..., Tensor]] = {
        OURS: lambda **batch: ours(**batch)[0],
        HUGGING_FACE: lambda **batch: stock(**batch)[0],
    }
    if compare.compiles and not compare.on_gpu:
        compiled = compiled_by_layer(stock, transformers.GradientCheckpointingLayer, dynamic=True)
        forms[COMPILED] = lambda **batch: compiled(**batch)[0]
    if compare.full and optional("onnxscript") and not compare.on_gpu:
        if optional("onnxruntime"):
            forms["ONNX Runtime"] = onnx_runtime(onnx_file(), stock.config)
        if optional("openvino"):
            forms["OpenVINO"] = open_vino(onnx_file(), dtype)

    def run(form: Callable[..., Tensor]) -> list[Tensor]:
        return [form(**batch) for batch in batches]

    def tokens(form: Callable[..., Tensor]) -> list[Tensor]:
        return [form(**batch)[rows] for batch, rows in zip(batches[:3], real, strict=False)]

    with torch.inference_mode():
        compare(
            f"{len(lines)} lines of {origin}, batch {size}",
            {name: partial(run, form) for name, form in forms.items()},
            dtype,
            flops=layer_flops(stock.encoder, sum(int(rows.sum()) for rows in real)) / 3,
            bytes_moved=sum(weight.nbytes for weight in stock.encoder.parameters()),
            passes=len(batches),
            checked={name: partial(tokens, form) for name, form in forms.items()},
            memory=False,
            stock=HUGGING_FACE,
        )


def compiled_model(stock: Any) -> Any:
    """A copy for inputs of one shape. On a CPU, a whole model would take minutes to compile."""
    if stock.device.type == "cuda":
        return torch.compile(copy.deepcopy(stock), dynamic=False)
    return compiled_by_layer(stock, transformers.GradientCheckpointingLayer)


def chosen_dtype(compare: Comparison, other: str | None) -> torch.dtype:
    """The device's main one, or the other of float32 and bfloat16."""
    dtype = main_dtype(compare.device)
    return dtype if other is None else F32 if dtype == BF16 else BF16


@heading("fine-tuning on padded text")
@sizes("dtype", [], [None, "other"])
def bench_bert_fine_tuning(compare: Comparison, request: pytest.FixtureRequest, dtype: Any) -> None:
    """A step on 32 padded lines, with dropout and fused AdamW. Bfloat16 is autocast's."""
    dtype, name = chosen_dtype(compare, dtype), MODELS["BERT"][1]
    lines, origin = sentences(request.config.getoption("--text"), 32)
    (batch,) = tokenized(name, lines, 32, compare.device)
    batch["labels"] = torch.arange(32, device=compare.device) % 2
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(name).to(compare.device)
    models = {OURS: tk.accelerate(copy.deepcopy(stock), skip_padding=True), HUGGING_FACE: stock}
    checked = list(models)
    if compare.compiles:
        models[COMPILED] = compiled_model(stock)

    def loss(model: Any, drops: bool) -> Tensor:
        if model.training != drops:
            model.train(drops)
        with torch.autocast(compare.device.type, BF16, enabled=dtype == BF16):
            return model(**batch).loss

    def step(model: Any, optimizer: torch.optim.Optimizer) -> None:
        loss(model, True).backward()
        optimizer.step()
        optimizer.zero_grad()

    # At a rate of 0 the step does all its work, and the models stay comparable.
    adam = partial(torch.optim.AdamW, lr=0.0, fused=True)
    compare(
        f"BERT-base, 32 lines of {origin}",
        {label: partial(step, m, adam(m.parameters())) for label, m in models.items()},
        dtype,
        flops=layer_flops(stock.bert.encoder, int(batch["attention_mask"].sum())),
        checked={label: partial(loss, models[label], False) for label in checked},
        memory=False,
        stock=HUGGING_FACE,
    )


MODELS = {
    "BERT": ("AutoModel", "google-bert/bert-base-uncased"),
    "ViT": ("AutoModel", "google/vit-base-patch16-224"),
    "GPT-2": ("AutoModelForCausalLM", "openai-community/gpt2"),
    "T5-small": ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
    "BART-large": ("AutoModelForSeq2SeqLM", "facebook/bart-large-cnn"),
}


@heading("Hugging Face models under accelerate")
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
    models = {OURS: tk.accelerate(copy.deepcopy(stock)), HUGGING_FACE: stock}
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
        extra |= {"use_cache": False} if model.can_generate() else {}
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
    if compare.compiles and work == "training" and not compare.on_gpu:
        calls[COMPILED] = partial(train, compiled_model(stock), True)
    case = f"{name}, {'8 tokens, 4 beams' if work == 'generate' else 'forward + backward'}"
    compare(case, calls, dtype, checked=checked, memory=False, stock=HUGGING_FACE)
