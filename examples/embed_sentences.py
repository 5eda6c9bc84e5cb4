"""Embeds each line of a text file with all-MiniLM-L6-v2, loaded into `tk.nn.TransformerEncoder`.

    python examples/embed_sentences.py sentences.txt [--output embeddings.npy]

It then runs Hugging Face's own model on the same batches, and compares the two.
"""

import argparse
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import transformer_kernels as tk
from transformer_kernels.seq2seq.text import read_lines

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # what the model was trained to embed


class SentenceEncoder(nn.Module):
    """BERT is a post-norm encoder with GELU, so only the weights' names differ."""

    def __init__(self, bert: Any, modules: ModuleType = tk.nn) -> None:
        super().__init__()
        config = bert.config
        sizes = (config.hidden_size, config.num_attention_heads, config.intermediate_size)
        layer = modules.TransformerEncoderLayer(*sizes, 0.0, "gelu", config.layer_norm_eps, True)
        self.embeddings = bert.embeddings
        self.encoder = modules.TransformerEncoder(layer, config.num_hidden_layers)
        for ours, theirs in zip(self.encoder.layers, bert.encoder.layer, strict=True):
            own = theirs.attention.self
            state = {}
            for kind in ("weight", "bias"):
                parts = [getattr(linear, kind) for linear in (own.query, own.key, own.value)]
                state[f"self_attn.in_proj_{kind}"] = torch.cat(parts)
                for name, module in {
                    "self_attn.out_proj": theirs.attention.output.dense,
                    "norm1": theirs.attention.output.LayerNorm,
                    "linear1": theirs.intermediate.dense,
                    "linear2": theirs.output.dense,
                    "norm2": theirs.output.LayerNorm,
                }.items():
                    state[f"{name}.{kind}"] = getattr(module, kind)
            ours.load_state_dict(state)
        self.to(bert.device, bert.dtype).eval()

    def token_states(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.encoder(self.embeddings(input_ids), src_key_padding_mask=attention_mask == 0)


@torch.inference_mode()
def embed(token_states: Callable[..., Tensor], batches: list[Any]) -> tuple[Tensor, float]:
    """The normalised mean over each line's tokens, and the seconds that it took."""
    token_states(**batches[0])
    start = time.perf_counter()
    sums = [(token_states(**b) * b["attention_mask"][..., None]).sum(1) for b in batches]
    return F.normalize(torch.cat(sums)).cpu(), time.perf_counter() - start


def main() -> None:
    from transformers import AutoModel, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--output", help="where to save the embeddings, as .npy")
    parser.add_argument(
        "--truncate", action="store_true", help=f"cut lines at {MOST_TOKENS} tokens"
    )
    args = parser.parse_args()
    try:
        lines = [line.text for line in read_lines(args.file)]
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    if not lines:
        parser.exit(1, f"{args.file}: the file is empty\n")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, bert = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModel.from_pretrained(MODEL).to(device),
    )
    for number, ids in enumerate(tokenizer(lines, verbose=False)["input_ids"], 1):
        if len(ids) > MOST_TOKENS and not args.truncate:
            parser.exit(
                1, f"{args.file}, line {number}: over {MOST_TOKENS} tokens; see --truncate\n"
            )
    options = {
        "padding": True,
        "truncation": True,
        "max_length": MOST_TOKENS,
        "return_token_type_ids": False,
    }
    batches = [
        tokenizer(lines[i : i + 32], return_tensors="pt", **options).to(device)
        for i in range(0, len(lines), 32)
    ]

    ours, seconds = embed(SentenceEncoder(bert).token_states, batches)
    theirs, their_seconds = embed(lambda **batch: bert(**batch)[0], batches)
    print(f"{len(lines) / seconds:.0f} lines/s, {their_seconds / seconds:.1f}x Hugging Face")
    print(f"largest difference from Hugging Face: {(ours - theirs).abs().max():.1e}")
    if args.output:
        np.save(args.output, ours.numpy())


if __name__ == "__main__":
    main()
