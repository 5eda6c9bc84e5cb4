"""What only a GPU can show. The kernel and module tests run on it as well."""

import gc
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import tables
from transformer_kernels.seq2seq import Seq2SeqTransformer

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("device"),
]


def training_step(x, bias, p=0.1):
    padding = torch.arange(x.size(2), device=x.device).expand(x.size(0), -1) >= 200
    with tk.use_backend("triton"):
        out = tk.scaled_dot_product_attention(x, x, x, bias, p, True, key_padding_mask=padding)
        out = tk.add_layer_norm(out, x, bias[0, :64], dropout_p=p)
    return out, *torch.autograd.grad(out, (x, bias), x)


def operands(device="cuda"):
    shapes = ((4, 4, 300, 64), (300, 300))
    return [
        torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
        for shape in shapes
    ]


def test_results_repeat_bit_for_bit():
    inputs, runs = operands(), []
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(5):
            torch.manual_seed(0)
            runs.append(training_step(*inputs))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


def test_no_call_waits_for_the_gpu():
    inputs, offsets = operands(), torch.tensor([0, 100, 300], dtype=torch.int32)
    rows, labels = inputs[0][0].transpose(0, 1), torch.zeros(300, dtype=torch.int64)
    torch.cuda.set_sync_debug_mode("error")
    try:
        training_step(*inputs)
        with tk.use_backend("triton"):
            out = tk.varlen_attention(rows, rows, rows, offsets, offsets, 300, 300)
            loss = tk.linear_cross_entropy(out[:, 0], rows[:, 1], labels)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def decode(x):
    lengths = torch.full(x.shape[:1], 300, dtype=torch.int32, device=x.device)
    return tk.decode_attention(x[:, :, 0], x, x, lengths)


def test_a_side_stream():
    x, bias = operands()
    expected = training_step(x, bias, 0.0)[0], decode(x.detach())
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**8)  # a kernel on any other stream would now read the zeros
        late.copy_(x.detach())
        found = training_step(late.requires_grad_(), bias, 0.0)[0], decode(late.detach())
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    x, bias = operands("cuda:1")
    found = training_step(x, bias, 0.0)[0], decode(x.detach())
    expected = (
        training_step(x.to("cuda:0"), bias.to("cuda:0"), 0.0)[0],
        decode(x.detach().to("cuda:0")),
    )
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(found, expected, check_device=False)


def test_each_replay_of_a_graph_draws_a_new_mask():
    x, bias = operands()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        training_step(x, bias), decode(x.detach())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        out, decoded = training_step(x, bias)[0], decode(x.detach())
    replays = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        replays.append(out.clone())
    assert not torch.equal(replays[0], replays[1])
    assert torch.equal(replays[0], replays[2])
    assert torch.equal(decoded, decode(x.detach()))


def test_rows_past_2_to_the_31_elements():
    x = torch.randn(2**23 + 16, 256, dtype=torch.bfloat16)
    with tk.use_backend("triton"):
        for op in (tk.softmax, lambda rows: tk.layer_norm(rows, 256)):
            assert torch.equal(op(x)[-16:], op(x[-16:]))


def test_a_mask_past_2_to_the_32_elements():
    length = 73_728
    x, mask = (
        torch.randn(1, 1, length, 64, dtype=torch.bfloat16),
        torch.eye(length, dtype=torch.bool),
    )
    torch.testing.assert_close(tk.scaled_dot_product_attention(x, x, x, mask), x)


@pytest.mark.parametrize(
    "call",
    [
        "tk.decode_attention(x[:, :, 0], x, x, t([9]))",
        "tk.varlen_attention(x[0], x[0], x[0], t([0, 9]), t([0, 9]), 9, 9)",
        "with tk.use_backend('triton'): tk.cross_entropy(x[0, 0], t([0, 0, 0, 99]))",
    ],
)
def test_values_out_of_range_fail_a_device_side_assertion(call):
    setup = "import torch, transformer_kernels as tk; torch.set_default_device('cuda')"
    program = (
        f"{setup}\nx, t = torch.ones(1, 1, 4, 16), torch.tensor\n{call}\ntorch.cuda.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "device-side assert" in done.stderr


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_cuda_kernel_under_compute_sanitizer(tool, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # or overruns land in torch's pool
    sanitizer = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        "--kernel-name",
        "kns=tk",
    ]
    tests = ["tests/kernels/test_decode_attention.py", "--backends=cuda", "-q"]
    done = subprocess.run(
        [*sanitizer, sys.executable, "-m", "pytest", *tests], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]


def run_alone(program, **environment):
    """In a process that has compiled and loaded nothing yet."""
    setup = "import torch, transformer_kernels as tk\n"
    command = [sys.executable, "-c", setup + textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_kernel_may_compile_during_a_capture(tmp_path):
    program = """
        x, graph = torch.randn(2, 2, 70, 32, device="cuda").half(), torch.cuda.CUDAGraph()
        with tk.use_backend("triton"):
            with torch.cuda.graph(graph):
                out = tk.layer_norm(tk.scaled_dot_product_attention(x, x, x), 32)
            x.normal_()
            graph.replay()
            assert torch.equal(out, tk.layer_norm(tk.scaled_dot_product_attention(x, x, x), 32))
    """
    run_alone(program, TRITON_CACHE_DIR=str(tmp_path))


def test_triton_debug_does_not_trap_the_dropout_hash():
    program = """
        x = torch.ones(2, 2, 200, 32, device="cuda", dtype=torch.half, requires_grad=True)
        with tk.use_backend("triton"):
            out = tk.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
            tk.add_layer_norm(out, x, dropout_p=0.5).sum().backward()
        assert 0.9 < out.mean() < 1.1 and out.std() > 0.01 and x.grad.isfinite().all()
    """
    run_alone(program, TRITON_DEBUG="1")


@pytest.mark.parametrize("length", [100, 700])
def test_a_direct_launch_repeats_the_first_one(length):
    """The first launch of a binary takes Triton's public path, and later ones do not."""
    x = torch.randn(3, 5, length, 48, dtype=torch.float16, requires_grad=True)
    runs = []
    for _ in range(2):
        with tk.use_backend("triton"):
            out = tk.softmax(tk.scaled_dot_product_attention(x, x, x, is_causal=True))
        runs.append((out, *torch.autograd.grad(out, x, x)))
    assert torch.equal(runs[0][0], runs[1][0])
    torch.testing.assert_close(*runs, rtol=2e-3, atol=1e-4)


def test_tiles_that_overflow_shared_memory_lose_stages():
    x, bias = torch.randn(1, 1, 512, 64, dtype=torch.float16), torch.randn(512, 512)
    before = tables.table_for(0)
    tables.install(
        0, tables.Table({"forward/16-bit/head 64/masked/any keys": [128, 64, 8, 8, None]})
    )
    try:
        with tk.use_backend("triton"):
            out = tk.scaled_dot_product_attention(x, x, x, bias)
    finally:
        tables.install(0, before)
    expected = ((x.float() @ x.float().mT) / 8 + bias).softmax(-1) @ x.float()
    torch.testing.assert_close(out, expected.half(), rtol=2e-3, atol=2e-3)


def test_two_threads_generate_at_once():
    model = Seq2SeqTransformer(50, 50, 64, 4, 2, 128).eval()
    sources = [torch.randint(3, 50, (batch, 9)) for batch in (1, 2, 3, 4)] * 3
    expected = [model.generate(source, 12, 12) for source in sources]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda source: model.generate(source, 12, 12), sources))
    assert all(map(torch.equal, found, expected))


def test_generating_again_holds_no_more_memory():
    model, source = Seq2SeqTransformer(50, 50, 64, 4, 2, 128).eval(), torch.randint(3, 50, (2, 9))
    held = []
    for _ in range(12):
        model.generate(source, 12, 12)
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    assert held[-1] <= held[1]
