"""An accelerated model under the rest of PyTorch."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import transformer_kernels as tk

from .comparison import assert_same, padding, randomized, results

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pair(dropout=0.0, **options):
    theirs = randomized(nn.Transformer(16, 2, 1, 1, 32, dropout, "gelu", batch_first=True))
    return tk.accelerate(copy.deepcopy(theirs), **options), theirs


def batch(size=3, length=7):
    pad = padding([length - i for i in range(size)], length)
    masks = {
        "tgt_mask": torch.ones(length - 2, length - 2, dtype=torch.bool).triu(1),
        "src_key_padding_mask": pad,
        "memory_key_padding_mask": pad,
        "tgt_key_padding_mask": pad[:, 2:],
    }
    return (torch.randn(size, length, 16), torch.randn(size, length - 2, 16)), masks


@pytest.mark.parametrize(("compiler", "skip_padding"), [("inductor", False), ("aot_eager", True)])
def test_compile_in_one_graph_for_all_shapes(device, compiler, skip_padding):
    torch.compiler.reset()
    ours, _ = pair(skip_padding=skip_padding)
    compiled = copy.deepcopy(ours)
    compiled.compile(fullgraph=True, dynamic=True, backend=compiler)
    for step, shape in enumerate([(3, 7), (4, 11), (2, 9)]):
        inputs, masks = batch(*shape)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same(compiled, ours, *inputs, **masks)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_autocast_gives_torchs_dtypes(device, mode):
    ours, theirs = (model.train(mode is torch.enable_grad) for model in pair())
    (source, target), masks = batch()
    calls = [
        lambda m: m(source, target, **masks),
        lambda m: m.decoder.layers[0].multihead_attn(target, source, source),
        lambda m: m.decoder.norm(target.bfloat16()),
        lambda m: m.decoder.layers[0].linear1(target),
    ]
    torch.backends.mha.set_fastpath_enabled(False)  # it overlooks CPU autocast
    try:
        with mode(), torch.autocast(source.device.type, torch.bfloat16):
            for call in calls:
                torch.testing.assert_close(call(ours), call(theirs), atol=0.06, rtol=0.03)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_autocast_gradients(device):
    inputs, masks = batch()
    found = []
    for model in pair():
        with torch.autocast(inputs[0].device.type, torch.bfloat16):
            grads = results(model, inputs, masks)["parameters"]
        found.append(torch.cat([grad.flatten() for grad in grads.values()]))
    assert found[0].dtype == torch.float32
    assert (found[0] - found[1]).norm() < 0.03 * found[1].norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(device, reentrant):
    ours, _ = pair(dropout=0.3, skip_padding=True)
    (source, target), masks = batch()
    grads = []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(2)
        leaf = source.clone().requires_grad_()
        run(lambda x: ours(x, target, **masks), leaf).square().sum().backward()
        grads.append(leaf.grad)
    torch.testing.assert_close(*grads)


def test_inference_mode(device):
    inputs, masks = batch()
    with torch.inference_mode():
        torch.testing.assert_close(*(model.eval()(*inputs, **masks) for model in pair()))


def test_meta_device():
    with torch.device("meta"):
        inputs, masks = batch()
        out = pair(0.1, skip_padding=True)[0](*inputs, **masks)
    assert (out.shape, out.is_meta) == ((3, 5, 16), True)


def test_deepcopy_and_pickle_of_our_classes(device):
    ours = tk.nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True)
    tk.accelerate(ours, skip_padding=True)
    inputs, masks = batch()
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(twin.encoder.layers[0]) is tk.nn.TransformerEncoderLayer
        assert torch.equal(twin(*inputs, **masks), ours(*inputs, **masks))


def math_attention():
    """Torch's fused attention has no second derivative."""
    return nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)


def test_second_derivatives(device):
    (source, target), masks = batch()
    found = []
    for model in pair():
        leaf = source.clone().requires_grad_()
        with math_attention():
            loss = model(leaf, target, **masks).sin().sum()
        (grad,) = torch.autograd.grad(loss, leaf, create_graph=True)
        weights = [p for p in model.parameters() if p.dim() > 1]
        found.append(torch.autograd.grad(grad.square().sum(), [leaf, *weights]))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_per_sample_gradients_and_forward_mode(device):
    (source, target), _ = batch()
    found = []
    for model in pair():

        def loss(parameters, *inputs, model=model):
            return torch.func.functional_call(model, parameters, inputs).sin().sum()

        parameters = dict(model.named_parameters())
        with math_attention():
            grads = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, source, target)
            found.append((grads, torch.func.jvp(model, (source, target), (source, target))))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_export_holds_only_torchs_operators():
    ours, theirs = (model.eval() for model in pair())
    inputs, masks = batch()
    exported = torch.export.export(ours, inputs, masks)
    assert "transformer_kernels" not in exported.graph_module.code
    inputs, masks = batch()
    torch.testing.assert_close(exported.module()(*inputs, **masks), theirs(*inputs, **masks))


def test_onnx_runs_at_another_shape(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    ours, theirs = (model.encoder.eval() for model in pair())
    (source, _), masks = batch()
    sizes = {0: "batch", 1: "length"}
    inputs = {"src": source, "src_key_padding_mask": masks["src_key_padding_mask"]}
    torch.onnx.export(
        ours, (), tmp_path / "m.onnx", kwargs=inputs, dynamic_shapes=dict.fromkeys(inputs, sizes)
    )
    (source, _), masks = batch(4, 11)
    inputs = {"src": source, "src_key_padding_mask": masks["src_key_padding_mask"]}
    session = runtime.InferenceSession(tmp_path / "m.onnx")
    (out,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(out), theirs(**inputs), atol=1e-5, rtol=1e-4)


def test_ddp_and_fsdp_on_two_processes():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *address, "-m", "tests.modules.distributed"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("agrees") == 4
