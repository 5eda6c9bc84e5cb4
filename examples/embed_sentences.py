"""Embeds each line of a text file with all-MiniLM-L6-v2, before and after `tk.accelerate`.

python examples/embed_sentences.py sentences.txt [--output embeddings.npy]
"""

import argparse
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import transformer_kernels as tk
from transformer_kernels.seq2seq.text import read_lines

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # what the model was trained to embed


@torch.inference_mode()
def embed(model: Any, batches: list[Any]) -> tuple[Tensor, float]:
    """The normalised mean over each line's tokens, and the seconds that it took."""
    model(**batches[0])
    start = time.perf_counter()
    sums = [(model(**b)[0] * b["attention_mask"][..., None]).sum(1) for b in batches]
    return F.normalize(torch.cat(sums)).cpu(), time.perf_counter() - start


def main() -> None:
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
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL).to(device)
    for number, ids in enumerate(tokenizer(lines, verbose=False)["input_ids"], 1):
        if len(ids) > MOST_TOKENS and not args.truncate:
            parser.exit(
                1, f"{args.file}, line {number}: over {MOST_TOKENS} tokens; see --truncate\n"
            )
    options = {"padding": True, "truncation": True, "max_length": MOST_TOKENS}
    batches = [
        tokenizer(lines[i : i + 32], return_tensors="pt", **options).to(device)
        for i in range(0, len(lines), 32)
    ]

    theirs, their_seconds = embed(model, batches)
    tk.accelerate(model, skip_padding=True)
    ours, seconds = embed(model, batches)
    print(f"{len(lines) / seconds:.0f} lines/s, {their_seconds / seconds:.1f}x Hugging Face")
    print(f"largest difference from Hugging Face: {(ours - theirs).abs().max():.1e}")
    if args.output:
        np.save(args.output, ours.numpy())


if __name__ == "__main__":
    main()
