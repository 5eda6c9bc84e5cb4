"""Part of `distributed.py`: under DDP and FSDP the loss is fused, with stock's results."""

import copy
import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import transformer_kernels as tk
from transformer_kernels.integrations import lazy_logits

from .language_models import batch, build


def shard(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def check_fused_loss():
    torch.manual_seed(0)
    theirs = build("gemma2")
    batches = [batch(theirs) for _ in range(2)]
    expected = [theirs(**inputs) for inputs in batches]
    (sum(out.loss for out in expected) / 2).backward()
    ddp = nn.parallel.DistributedDataParallel
    for wrap in (ddp, functools.partial(ddp, find_unused_parameters=True), shard):
        ours = wrap(tk.accelerate(copy.deepcopy(theirs)))
        for _ in range(2):
            ours.zero_grad()
            with mock.patch.object(lazy_logits, "_read", side_effect=AssertionError):
                out = ours(**batches[dist.get_rank()])
                out.loss.backward()
        assert isinstance(out.logits, lazy_logits.LazyLogits)
        for found, parameter in zip(ours.parameters(), theirs.parameters(), strict=True):
            grad = found.grad.full_tensor() if wrap is shard else found.grad
            torch.testing.assert_close(grad, parameter.grad, atol=1e-5, rtol=1e-4)
        logits = ours(**batches[dist.get_rank()]).logits
        torch.testing.assert_close(logits, expected[dist.get_rank()].logits)
