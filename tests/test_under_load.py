"""The CPU kernels with several threads and processes, and out of memory."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import transformer_kernels as tk
from transformer_kernels.backends import products

from .kernels import test_linear
from .support.cases import attention_inputs, check_attention, check_norm


def work(seed):
    generator = torch.Generator().manual_seed(int(seed))
    x = torch.randn(2, 2, 150 + int(seed), 64, generator=generator, requires_grad=True)
    with tk.use_backend("cpp"):
        out = tk.layer_norm(tk.scaled_dot_product_attention(x, x, x, is_causal=True), 64)
    return torch.autograd.grad(out, x, x)[0]


def test_calls_from_several_python_threads():
    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, pool.map(work, range(24)), map(work, range(24))))


@pytest.mark.filterwarnings("ignore")
def test_forked_workers_after_the_parent_used_its_threads():
    expected = [work(seed) for seed in range(4)]
    loader = DataLoader(
        range(4), None, num_workers=2, collate_fn=work, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(list(loader), expected)


@pytest.fixture(params=[1, 7])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    with tk.use_backend("cpp"):
        yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("bias", [None, (300, 300), (3, 1, 1, 300), (1, 2, 300, 300)])
def test_any_number_of_threads(threads, bias):
    check_attention(
        *attention_inputs(torch.float32, 3, 2, 300, 300), bias and torch.randn(bias), is_causal=True
    )
    check_norm(*torch.randn(2, 300, 500), *torch.randn(2, 500), p=0.1)
    assert torch.equal(work(0), work(0))


@pytest.mark.parametrize("autocast", [False, True])
def test_torchs_products_under_our_kernels(monkeypatch, autocast):
    monkeypatch.setattr(products, "extension_is_faster", lambda *product: False)
    with tk.use_backend("cpp"):
        x, weight, bias = test_linear.operands(torch.float32, (2, 200), 300, 400)
        test_linear.check(x, weight, bias)
        test_linear.check(x.mT.contiguous().mT, weight.repeat(1, 2)[:, :300], bias, "gelu")
        leaves = [x.requires_grad_(), weight.requires_grad_()]
        target = torch.randint(400, (2, 200))
        with torch.autocast("cpu", enabled=autocast):
            ours = tk.linear_cross_entropy(x, weight, target)
            plain = torch.nn.functional.cross_entropy((x @ weight.t()).mT, target)
        results = [(loss, *torch.autograd.grad(loss, leaves)) for loss in (ours, plain)]
        for found, expected in zip(*results, strict=True):
            assert (found - expected).norm() < (1e-2 if autocast else 1e-5) * expected.norm()


def test_a_failed_allocation_is_an_exception():
    program = """
import resource, torch, transformer_kernels as tk
query, keys = torch.ones(1, 2, 64, 256), torch.ones(256).expand(1, 2, 2**29, 256)
resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
try:
    tk.scaled_dot_product_attention(query, keys, keys)
except MemoryError:
    print(tk.scaled_dot_product_attention(query, query, query).mean().item())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "1.0\n", done.stderr
