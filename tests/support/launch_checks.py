"""`Kernel.launch` beside Triton's public path. `test_launch.py` runs this in its own process."""

import importlib.util
import itertools
import os
import struct
from typing import Any, NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

import transformer_kernels as tk
from transformer_kernels import backends
from transformer_kernels.backends.triton import dropout, launch
from transformer_kernels.backends.triton.launch import Kernel, Pointer, kernel

from . import compilation
from .cuda_driver import StandIn

FAR = 0x7F00_0000_0000  # where a card's memory usually lies
# Each class that Triton specialises on, twice, and both sides of each boundary.
INTEGERS = (16, 1, 0, 17, 2, 8, 2**31 - 16, 2**31 - 1, 2**31, 2**31 + 1, 2**40, 2**40 + 8, -16, -1)


class DeviceTensor:
    """All that a launch reads of a tensor."""

    def __init__(self, address=FAR, dtype=torch.float32, device=0):
        self.dtype, self.data_ptr, self.get_device = dtype, lambda: address, lambda: device


class Pair(NamedTuple):
    out: Any
    x: Any


@kernel
def flat(
    out_ptr: Pointer,
    x_ptr: Pointer,
    strides: tl.tuple,
    count: tl.int32,
    offset: tl.int64,
    scale: tl.float32,
    BLOCK: tl.constexpr,
):
    at = tl.arange(0, BLOCK) * strides[0][1] + strides[0][0]  # vectors where they are aligned
    tl.store(out_ptr + at, scale if x_ptr is None else tl.load(x_ptr + at), offset < count)


@kernel
def named(
    ptrs: tl.tuple,
    strides: tl.tuple,
    count: tl.int32,
    offset: tl.int64,
    scale: tl.float32,
    BLOCK: tl.constexpr,
):
    at = tl.arange(0, BLOCK) * strides[0][1] + strides[0][0]  # vectors where they are aligned
    tl.store(ptrs.out + at, scale if ptrs.x is None else tl.load(ptrs.x + at), offset < count)


@kernel
def hashes(out_ptr: Pointer, seed_ptr: Pointer, threshold: tl.int32):
    at = tl.arange(0, 128)
    kept = dropout.dropout(tl.load(out_ptr + at), seed_ptr, (threshold, 2.0), at.to(tl.int64), at)
    tl.store(out_ptr + at, kept)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def public_calls(driver, monkeypatch):
    """The binary of each launch that took Triton's public path."""
    calls, run = [], JITFunction.run

    def counted(*args, **options):
        calls.append(run(*args, **options))
        return calls[-1]

    monkeypatch.setattr(JITFunction, "run", counted)
    driver.launches.clear()
    return calls


@pytest.fixture
def compared(driver, public_calls, monkeypatch):
    """Makes each launch three: as it comes, directly, and publicly. Lists the direct ones."""
    monkeypatch.setattr(launch, "_launches_directly", True)  # so that a new Triton can be tried
    launches, ours = [], Kernel.launch

    def compare(self, programs, tensors, strides, *scalars):
        driver.launches.clear()
        ours(self, programs, tensors, strides, *scalars)
        public_calls.clear()
        with driver.on_device(tensors[0].get_device()):
            ours(self, programs, tensors, strides, *scalars)
            assert not public_calls
            pointers = tensors if type(tensors) is tuple else [tensors]
            rest = [strides, *scalars] if strides else scalars
            self.function[(programs,)](*pointers, *rest, **self.options)
        first, direct, public = driver.launches
        assert first == direct == public
        assert public.loaded_on == public.device == tensors[0].get_device()
        launches.append(direct)

    monkeypatch.setattr(Kernel, "launch", compare)
    return launches


def launcher(function=flat):
    prepared = Kernel(function, BLOCK=512, num_warps=2)

    def run(out=None, x=None, strides=(16, 1), scalars=(5, 0, 0.5), programs=3):
        tensors = (out or DeviceTensor(), x)
        tensors = Pair(*tensors) if function is named else tensors
        prepared.launch(programs, tensors, (strides, None), *scalars)

    return run


both_forms = pytest.mark.parametrize("function", [flat, named], ids=["flat", "named"])


@both_forms
def test_the_record_holds_what_was_passed(compared, function):
    run = launcher(function)
    run(DeviceTensor(FAR), DeviceTensor(FAR + 2**33), (48, 1), (7, 2**35, 0.25), 2**31 - 1)
    assert compared[0].shape[:6] == (2**31 - 1, 1, 1, 64, 1, 1)
    expected = struct.pack("<QQiiqf", FAR, FAR + 2**33, 48, 7, 2**35, 0.25)  # a 1 is compiled in
    assert b"".join(compared[0].arguments[:6]) == expected


@both_forms
def test_alignments_and_dtypes(compared, function):
    run = launcher(function)
    for out, x in itertools.product((0, 4, 8, 16, 2**32, 2**32 + 4), repeat=2):
        run(DeviceTensor(FAR + out), DeviceTensor(FAR + x))
    assert len({each.binary for each in compared}) == 4
    run(x=DeviceTensor(0))  # an empty tensor
    run(x=None)
    run(x=DeviceTensor(dtype=torch.bfloat16))
    assert len({each.binary for each in compared}) == 6


@both_forms
def test_strides(compared, function):
    run = launcher(function)
    for value in INTEGERS:
        run(strides=(value, 1))
    assert len({each.binary for each in compared}) == 5
    for strides in [(1, 16), (1, 2**31), (16, 16)]:
        run(strides=strides)
    assert len({each.binary for each in compared}) == 8


@both_forms
def test_scalars_never_select_a_binary(compared, function):
    run = launcher(function)
    for value in INTEGERS:
        run(scalars=(min(value, 2**31 - 1), value, value), programs=1)
    assert len({each.binary for each in compared}) == 1


def test_a_seed_may_have_any_alignment(compared):
    prepared = Kernel(hashes)
    for offset in (0, 8):
        prepared.launch(1, (DeviceTensor(), DeviceTensor(FAR + offset, torch.int64)), None, 0)
    assert compared[0].binary == compared[1].binary


def test_the_tensors_device_and_its_current_stream(compared, driver, monkeypatch):
    run = launcher()
    for device, stream in [(0, 0), (1, 0), (1, 7), (0, 7)]:
        monkeypatch.setattr(driver, "stream", stream)
        run(DeviceTensor(device=device))
    assert [each.stream for each in compared] == [1000, 2000, 2007, 1007]


OPS = {
    "attention": lambda: compilation.attention(length=43, padded=True),
    "softmax": lambda: compilation.softmax(1),
}
MORE_OPS = {
    "long attention": lambda: compilation.attention(length=129, masked=True),
    "packed attention": lambda: compilation.varlen(1),
    "decode": lambda: compilation.decode(torch.bfloat16, 64, beams=True),
    "layer norm": lambda: compilation.add_layer_norm(32),
    "activation": lambda: compilation.linear("relu"),
    "gated activation": lambda: compilation.gated_activation("silu", 40),
    "rotary": lambda: compilation.rotary(16, 8),
    "int8": lambda: compilation.int8_linear(1, torch.bfloat16, 100, 40),
    "cross entropy": compilation.cross_entropy,
    "product": lambda: compilation.float32_product(1, 2048, 17),
}
if os.environ.get("TK_ALL_LAUNCHES") == "1":
    OPS |= MORE_OPS


@pytest.mark.parametrize("op", OPS)
def test_ops(compared, monkeypatch, op):
    monkeypatch.setattr(backends, "why_not_on", lambda *args: None)
    with tk.use_backend("triton"):
        OPS[op]()
    assert compared


@pytest.mark.parametrize(
    ("version", "expected"),
    [*((f"{tested}.1", 1) for tested in launch.TESTED_VERSIONS), ("3.60.0", 3), ("4.0.0+git1", 3)],
)
def test_only_a_tested_triton_launches_directly(
    driver, public_calls, monkeypatch, version, expected
):
    monkeypatch.setattr(triton, "__version__", version)
    module = importlib.util.module_from_spec(launch.__spec__)
    launch.__spec__.loader.exec_module(module)
    monkeypatch.setitem(globals(), "Kernel", module.Kernel)
    run = launcher()
    for _ in range(3):
        run()
    assert (len(public_calls), len(driver.launches)) == (expected, 3)


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("is_assigned", [False, True], ids=["added", "assigned"])
def test_hooks_fire(driver, public_calls, monkeypatch, name, is_assigned):
    monkeypatch.setattr(launch, "_launches_directly", True)
    run, heard, chain = launcher(), [], getattr(triton.knobs.runtime, name)

    def hook(metadata):
        heard.append(metadata.get()["name"])

    run()
    monkeypatch.setattr(triton.knobs.runtime, name, hook) if is_assigned else chain.add(hook)
    run()
    monkeypatch.setattr(triton.knobs.runtime, name, None) if is_assigned else chain.remove(hook)
    run()
    assert (heard, len(public_calls), len(driver.launches)) == (["flat"], 2, 3)


def test_private_names(driver, public_calls):
    """What `launch.py` uses that Triton does not document, so that a failure names the change."""
    launcher()()
    (binary,), active = public_calls, triton.runtime.driver.active
    assert flat.arg_names[-2:] == ["scale", "BLOCK"]
    assert triton.knobs.runtime.launch_enter_hook.calls == []
    assert triton.knobs.runtime.launch_exit_hook.calls == []
    assert driver.binaries[binary.function - 1][0] == driver.launches[0].binary
    stream = active.get_current_stream(active.get_current_device())
    handles = (binary.function, binary.packed_metadata, None, None, None)
    binary.run(3, 1, 1, stream, *handles, FAR, 0, ((16, 1), None), 5, 0, 0.5, 512)
    assert driver.launches[1] == driver.launches[0]


def test_debugging_does_not_trap_the_dropout_hash(public_calls, monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)  # what TRITON_DEBUG=1 sets
    tensors = (DeviceTensor(), DeviceTensor(dtype=torch.int64))
    Kernel(hashes).launch(1, tensors, None, 0)
    hashes[(1,)](*tensors, 0)
    ours, plain = public_calls
    assert ours.metadata.debug
    assert "__assertfail" in plain.asm["ptx"]
    assert "__assertfail" not in ours.asm["ptx"]


def test_multiplications_and_additions_fuse_whatever_the_default(public_calls, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    Kernel(hashes, num_warps=1).launch(1, (DeviceTensor(), None), None, 0)
    assert public_calls[0].metadata.enable_fp_fusion
