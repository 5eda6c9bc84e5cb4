"""`Seq2SeqTransformer`: generation, the forward pass, and the default training step."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from transformer_kernels import quantize, reference
from transformer_kernels.bench.gpu_peers import optional
from transformer_kernels.bench.inputs import F32, arrays, main_dtype, padding_mask
from transformer_kernels.bench.timing import EAGER, HUGGING_FACE, NUMPY, OURS
from transformer_kernels.seq2seq import Seq2SeqTransformer
from transformer_kernels.seq2seq.settings import Settings

from .bench_training import compare_steps, layer_flops
from .harness import ctranslate2_process
from .harness.cases import heading, sentences, sizes
from .harness.comparison import Comparison
from .stock_seq2seq import StockSeq2Seq, as_marian, save_for_ctranslate2

VOCABULARY, SOURCE_LENGTH, NEW_TOKENS = 10_000, 20, 24
_INT8_TOLERANCE = 0.02  # of the loss on an output
SEARCHES = [(n, beams, is_int8) for is_int8 in (False, True) for n in (1, 32) for beams in (1, 5)]


@pytest.fixture
def stack() -> Iterator[ExitStack]:
    with ExitStack() as opened:
        yield opened


@heading("generation, 512 wide, 6 + 6 layers")
@sizes("batch, beams, is_int8", SEARCHES[:1], SEARCHES[1:])
def bench_generation(
    compare: Comparison, stack: ExitStack, tmp_path: Path, batch: int, beams: int, is_int8: bool
) -> None:
    """Random weights, and a fixed number of new tokens, so that every contender does equal work."""
    dtype = main_dtype(compare.device)
    model = Seq2SeqTransformer(VOCABULARY, VOCABULARY, norm_first=False, positions="concatenated")
    model = model.to(compare.device, dtype).eval()
    source = torch.randint(3, VOCABULARY, (batch, SOURCE_LENGTH), device=compare.device)
    ours = quantize(copy.deepcopy(model)) if is_int8 else model
    calls: dict[str, Any] = {OURS: partial(ours.generate, source, NEW_TOKENS, NEW_TOKENS, beams)}
    if beams == 1 and not is_int8:
        calls[EAGER] = partial(StockSeq2Seq(model).eval().greedy, source, NEW_TOKENS)
    if optional("transformers") and not is_int8:
        marian, lengths = (
            as_marian(model),
            {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS},
        )
        calls[HUGGING_FACE] = lambda: marian.generate(
            source, num_beams=beams, suppress_tokens=[0, 1], **lengths
        )[:, 1:]
    if optional("ctranslate2") and not compare.on_gpu:
        save_for_ctranslate2(model, tmp_path)
        kind = "int8" if is_int8 else "float32"
        translate = stack.enter_context(
            ctranslate2_process.translator(tmp_path, torch.get_num_threads(), kind)
        )
        options = {
            "beam_size": beams,
            "min_decoding_length": NEW_TOKENS,
            "max_decoding_length": NEW_TOKENS,
            "suppress_sequences": [["0"], ["1"]],
        }
        calls[f"CTranslate2 {kind}"] = lambda: torch.tensor(translate(source.tolist(), **options))

    @torch.no_grad()
    def likelihood(call: Any) -> Tensor:
        """Rounding may break a tie between tokens either way, but not change how good they are."""
        tokens = call().to(source.device)
        return model.loss(source, torch.cat([torch.ones_like(tokens[:, :1]), tokens], 1), 0.0)

    checked = {name: partial(likelihood, call) for name, call in calls.items()}
    if is_int8:  # each rounds in its own way, and so is held to the float model instead
        exact = likelihood(partial(model.generate, source, NEW_TOKENS, NEW_TOKENS, beams))
        assert all(abs(check() / exact - 1) < _INT8_TOLERANCE for check in checked.values())
        checked = {}
    a_step = torch.nn.ModuleList([model.decoder, model.output])
    once = (
        sum(layer.multihead_attn.in_proj_weight.numel() for layer in model.decoder.layers) * 2 // 3
    )
    weights = layer_flops(a_step, 1) / 6 - once
    encoding = layer_flops(model.encoder, 1) / 6 + once
    flops = 2 * batch * (weights * (1 + beams * (NEW_TOKENS - 1)) + encoding * SOURCE_LENGTH)
    compare(
        f"batch {batch}, {beams} beam{'s' * (beams > 1)}, {NEW_TOKENS} tokens{', int8' * is_int8}",
        calls,
        dtype,
        flops=flops,
        bytes_moved=int(weights * (1 if is_int8 else dtype.itemsize)),
        passes=NEW_TOKENS,
        checked=checked,
        memory=False,
        stock=HUGGING_FACE if HUGGING_FACE in calls else None,
    )


def default_model_and_batch(
    compare: Comparison, path: Path | None
) -> tuple[Seq2SeqTransformer, Tensor, Tensor]:
    """What `train` uses unless told otherwise. Its vocabulary makes about 1.25 tokens of a word."""
    settings, size = Settings(), Settings().vocabulary_size
    shape = (
        settings.d_model,
        settings.nhead,
        settings.num_layers,
        settings.dim_feedforward,
        settings.dropout,
    )
    model = Seq2SeqTransformer(size, size, *shape, tie_embeddings=True, shared_vocabulary=True)
    lengths = torch.tensor(
        [round(1.25 * len(line.split())) + 1 for line in sentences(path, 1000)[0]]
    )
    lengths = lengths[2 * lengths.cumsum(0) <= settings.batch_tokens]
    source, target = (
        torch.randint(3, size, (len(n), int(n.max()))) * ~padding_mask(n, int(n.max()))
        for n in (lengths, lengths + 1)
    )
    target[torch.arange(len(lengths)), lengths] = model.eos_id
    return model.to(compare.device), source.to(compare.device), target.to(compare.device)


@heading("seq2seq, default model")
def bench_default_step(compare: Comparison, request: pytest.FixtureRequest) -> None:
    model, source, target = default_model_and_batch(compare, request.config.getoption("--text"))
    flops = layer_flops(model, int(source.count_nonzero()))
    models = {OURS: model, EAGER: StockSeq2Seq(model)}
    compare_steps(
        compare,
        "training step",
        models,
        lambda m: m.loss(source, target),
        F32,
        flops,
    )


@heading("seq2seq, default model")
@torch.no_grad()
def bench_default_forward(compare: Comparison, request: pytest.FixtureRequest) -> None:
    model, source, target = default_model_and_batch(compare, request.config.getoption("--text"))
    weights = dict(zip(model.state_dict(), arrays(*model.state_dict().values()), strict=True))
    ids = arrays(source, target)

    def numpy() -> float:
        logits = reference.seq2seq_logits(weights, model.options, ids[0], ids[1][:, :-1])
        return reference.seq2seq_loss(logits, ids[1][:, 1:], 0, 0.1)

    calls = {
        OURS: partial(model.eval().loss, source, target),
        EAGER: partial(StockSeq2Seq(model).eval().loss, source, target),
        NUMPY: numpy,
    }
    compare(
        "forward and loss",
        calls,
        flops=layer_flops(model, int(source.count_nonzero())) / 3,
        stock=EAGER,
    )
