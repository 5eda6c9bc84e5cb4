"""Compares one of our modules with torch's: outputs, input gradients and parameter gradients."""

import torch

from transformer_kernels.ops import block_node


def leaves_of(inputs):
    """Fresh leaves, in which inputs that were one tensor still are."""
    copies = {id(t): t.detach().clone().requires_grad_() for t in inputs}
    return [copies[id(t)] for t in inputs]


def results(module, inputs, options, keep=1):
    leaves = leaves_of(inputs)
    outputs = module(*leaves, **options)
    outputs = [t for t in (outputs if isinstance(outputs, tuple) else [outputs]) if t is not None]
    outputs = [out * keep for out in outputs]
    torch.manual_seed(1)
    sum((out * torch.randn(out.shape)).sum() for out in outputs).backward()
    grads = {name: parameter.grad for name, parameter in module.named_parameters()}
    module.zero_grad()
    return {"outputs": outputs, "inputs": [leaf.grad for leaf in leaves], "parameters": grads}


def assert_same(ours, theirs, *inputs, keep=1, **options):
    found, expected = (results(module, inputs, options, keep) for module in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def randomized(module):
    """Torch starts biases at 0 and gains at 1, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return module


def padding(lengths, length):
    return torch.arange(length) >= torch.tensor(lengths)[:, None]


def rows_of_products(monkeypatch):
    """A set that gathers the row count of each product that a block's node takes."""
    rows, product = set(), block_node.project_rows

    def counting(backend, left, *others):
        rows.add(left.size(0))
        return product(backend, left, *others)

    monkeypatch.setattr(block_node, "project_rows", counting)
    return rows
