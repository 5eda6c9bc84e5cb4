"""The back ends that kernel tests run on."""

import contextlib
import functools
import importlib.util
import platform
import shutil

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_kernels as tk
from transformer_kernels.backends import cpp, products

from . import native

INSTRUCTION_SETS = ("avx2", "avx512", "avx512_bf16", "neon")
KNOWN = (*INSTRUCTION_SETS, "triton", "cuda", "torch", "default", *native.BUILDS)


def available():
    names = [*cpp.extension.instruction_sets(), "torch", "default"]
    if importlib.util.find_spec("triton"):
        names.append("triton")
    if platform.machine() == "x86_64":
        if "avx512_bf16" not in names:
            names.append("avx512-emulated")
        if shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-g++"):
            names.append("neon-emulated")
    return names


def decode_only():
    return ["cuda" if torch.cuda.is_available() else "cuda-emulated"]


def runs_in_process(name):
    return name not in native.BUILDS


def is_interpreted(name):
    return name == "triton" and not torch.cuda.is_available()


def default_device(name):
    return contextlib.nullcontext() if name == "cpu" else torch.device(name)


@contextlib.contextmanager
def operators_run():
    """Collects the names of the operators that run in the block, ours and torch's."""
    names = set()

    class Collector(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.add(op._schema.name)
            return op(*args, **kwargs or {})

    with Collector():
        yield names


def _poison_fresh_buffers(monkeypatch):
    """So that an element which a kernel forgets to write cannot pass by luck."""

    def poisoned(allocate):
        @functools.wraps(allocate)
        def call(*args, **kwargs):
            fresh = allocate(*args, **kwargs)
            return fresh.fill_(torch.nan) if fresh.is_floating_point() else fresh

        return call

    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, poisoned(getattr(torch.Tensor, name)))


@contextlib.contextmanager
def pinned(name, monkeypatch):
    _poison_fresh_buffers(monkeypatch)
    with contextlib.ExitStack() as stack:
        if name in ("triton", "cuda", "default") and torch.cuda.is_available():
            stack.enter_context(default_device("cuda"))
        if is_interpreted(name):
            from . import interpreter

            stack.enter_context(interpreter.mended(monkeypatch))
        if name in INSTRUCTION_SETS:
            stack.callback(cpp.extension.use_instruction_set, cpp.extension.instruction_set())
            cpp.extension.use_instruction_set(name)
        if name in native.BUILDS:
            native.redirect(name, monkeypatch)
        if name != "default":
            monkeypatch.setattr(products, "extension_is_faster", lambda *product: True)
            stack.enter_context(tk.use_backend(name if name in ("triton", "torch") else "cpp"))
        yield
