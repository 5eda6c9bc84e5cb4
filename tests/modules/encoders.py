"""Tiny Hugging Face encoders, and batches for them."""

import contextlib
import copy

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.integrations import fused_stack
from transformer_kernels.integrations.kept_encoders import KeptEncoder

from .comparison import randomized

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 99}
OPTIONS = {
    "distilbert": {"hidden_dim": 48},
    "modernbert": {"local_attention": 6, "pad_token_id": 0, "norm_bias": True, "mlp_bias": True},
    "vit": {"image_size": 32, "patch_size": 8},
}
TEXT = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert"]
TOKENS = 11 + 7 + 3


def build(name, auto="AutoModel", **options):
    options = SMALL | {"intermediate_size": 48} | OPTIONS.get(name, {}) | options
    config = transformers.AutoConfig.for_model(name, **options)
    return randomized(getattr(transformers, auto).from_config(config)).eval()


def pair(name, auto="AutoModel", skip_padding=False, **options):
    """An accelerated model, and its stock original."""
    theirs = build(name, auto, **options)
    return tk.accelerate(copy.deepcopy(theirs), skip_padding=skip_padding), theirs


def batch_for(name, side="right"):
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    mask = (torch.arange(11) < torch.tensor([[11], [7], [3]])).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(5, 99, (3, 11)), "attention_mask": mask}


@contextlib.contextmanager
def fused_runs():
    """Yields a list with the (rows, steps) of each chain of fused blocks that runs."""
    runs, run_steps, run_kept = [], fused_stack.run_steps, KeptEncoder.run

    def counting(x, steps, norm_first):
        runs.append((x.numel() // x.size(-1), len(steps)))
        return run_steps(x, steps, norm_first)

    def counting_kept(self, x, layout, batch, arguments):
        if (out := run_kept(self, x, layout, batch, arguments)) is not None:
            runs.append((x.numel() // x.size(-1), len(self.steps(layout, batch, arguments))))
        return out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KeptEncoder, "run", counting_kept)
        patch.setattr(fused_stack, "run_steps", counting)
        yield runs


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
