import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk
from transformer_kernels import reference
from transformer_kernels.backends import products

from ..support.accuracy import array, assert_all_accurate


def problem(dtype, rows, classes, weighted, reduction, smoothing):
    """The targets, torch's options, the upstream gradient, and the exact loss and gradient."""
    target = torch.randint(classes, (rows,))
    target[::3] = 1
    weight = torch.rand(classes, dtype=dtype) + 0.5 if weighted else None
    options = {
        "weight": weight,
        "ignore_index": 1,
        "reduction": reduction,
        "label_smoothing": smoothing,
    }
    upstream = torch.randn(rows if reduction == "none" else (), dtype=dtype)
    weights = array(weight) if weighted else np.ones(classes)
    share = 1 / weights[array(target[target != 1])].sum() if reduction == "mean" else 1.0

    def exact(logits, softcap=None):
        args = (logits, array(target), weights, smoothing, 1, softcap)
        losses = reference.cross_entropy(*args) * share
        grad = reference.cross_entropy_backward(np.ones(rows) * array(upstream) * share, *args)
        return losses if reduction == "none" else losses.sum(), grad

    return target, options, upstream, exact


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(
    ("classes", "weighted", "smoothing"), [(5, True, 0.1), (301, False, 0.0), (9001, True, 0.2)]
)
def test_cross_entropy(backend, dtype, reduction, classes, weighted, smoothing):
    target, options, upstream, exact = problem(dtype, 11, classes, weighted, reduction, smoothing)
    logits = torch.randn(11, classes, dtype=dtype) * 3
    loss, grad = exact(array(logits))
    assert_all_accurate(
        lambda x: tk.cross_entropy(x, target, **options),
        lambda x: F.cross_entropy(x, target, **options),
        {"loss": loss, "grad": grad},
        (logits,),
        upstream,
    )


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("rows", "weighted"), [(20, False), (530, True)])
def test_linear_cross_entropy(backend, dtype, reduction, rows, weighted):
    target, options, upstream, exact = problem(dtype, rows, 61, weighted, reduction, 0.1)
    inputs = [torch.randn(shape, dtype=dtype) / 2 for shape in ((rows, 24), (61, 24), (61,))]
    loss, grad = exact(reference.linear(*map(array, inputs)))
    grads = reference.linear_backward(grad, *map(array, inputs))
    assert_all_accurate(
        lambda x, w, b: tk.linear_cross_entropy(x, w, target, linear_bias=b, **options),
        lambda x, w, b: F.cross_entropy(F.linear(x, w, b), target, **options),
        dict(zip(("loss", "grad_input", "grad_weight", "grad_bias"), (loss, *grads), strict=True)),
        inputs,
        upstream,
    )


@pytest.mark.parametrize(
    ("rows", "classes", "softcap", "reduction", "smoothing"),
    [(20, 61, 0.5, "none", 0.1), (530, 61, 3, "mean", 0.0), (9, 4099, 30.0, "sum", 0.1)],
)
def test_soft_cap(backend, dtype, rows, classes, softcap, reduction, smoothing):
    target, options, upstream, exact = problem(dtype, rows, classes, False, reduction, smoothing)
    inputs = [torch.randn(shape, dtype=dtype) / 2 for shape in ((rows, 24), (classes, 24))]
    loss, grad = exact(reference.linear(*map(array, inputs)), softcap)
    grads = reference.linear_backward(grad, *map(array, inputs))
    assert_all_accurate(
        lambda x, w: tk.linear_cross_entropy(x, w, target, softcap=softcap, **options),
        lambda x, w: F.cross_entropy((x @ w.t() / softcap).tanh() * softcap, target, **options),
        {"loss": loss, "grad_input": grads[0], "grad_weight": grads[1]},
        inputs,
        upstream,
    )


@pytest.mark.parametrize("softcap", [0, -1.0, math.inf, math.nan])
def test_a_soft_cap_is_a_positive_number(softcap):
    with pytest.raises(ValueError, match="softcap must be a positive number"):
        tk.linear_cross_entropy(torch.eye(2), torch.eye(2), torch.arange(2), softcap=softcap)


@pytest.mark.parametrize(
    ("shape", "targets"), [((7,), ()), ((2, 7, 3, 4), (2, 3, 4)), ((0, 7), (0,))]
)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_other_shapes(backend, shape, targets, reduction):
    args = (torch.randn(shape), torch.randint(7, targets))
    expected = F.cross_entropy(*args, reduction=reduction)
    torch.testing.assert_close(
        tk.cross_entropy(*args, reduction=reduction), expected, equal_nan=True
    )


def test_hidden_classes_and_ignored_nan(backend):
    logits = torch.tensor([[0, -math.inf, 0], [math.nan] * 3], requires_grad=True)
    loss = tk.cross_entropy(logits, torch.tensor([0, -100]))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    torch.testing.assert_close(logits.grad, torch.tensor([[-0.5, 0, 0.5], [0, 0, 0]]))


def test_every_target_ignored_gives_zero_gradients(backend):
    x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    target = torch.full((3,), -100)
    for loss in (tk.cross_entropy(x, target), tk.linear_cross_entropy(x, weight, target)):
        assert loss.isnan()
        loss.backward()
    assert x.grad.eq(0).all()
    assert weight.grad.eq(0).all()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_uint8_target_of_156_is_not_taken_for_minus_100(backend, smoothing):
    logits, target = torch.randn(3, 200, requires_grad=True), torch.tensor([156, 0, 199])
    losses = (
        tk.cross_entropy(logits, target.byte(), label_smoothing=smoothing),
        tk.linear_cross_entropy(logits, torch.eye(200), target.byte(), label_smoothing=smoothing),
    )
    expected = F.cross_entropy(logits, target, label_smoothing=smoothing)
    (expected_grad,) = torch.autograd.grad(expected, logits)
    for loss in losses:
        torch.testing.assert_close(
            (loss, *torch.autograd.grad(loss, logits)), (expected, expected_grad)
        )


@pytest.mark.parametrize(("rows", "targets"), [(1, 5), (5, 1), (1, 0)])
def test_rows_and_targets_do_not_broadcast(backend, rows, targets):
    logits = torch.randn(rows, 10, requires_grad=True)
    with pytest.raises(ValueError, match="target has shape"):
        tk.cross_entropy(logits, torch.zeros(targets, dtype=torch.int64))


def scaled_gradients(x, weight, target, scale):
    """The weight's gradient in float16 under a loss scale, and in float64."""
    weight, exact = weight.half().requires_grad_(), weight.half().double().requires_grad_()
    with torch.autocast(x.device.type, torch.float16):
        loss = tk.linear_cross_entropy(x.half(), weight, target)
    (loss * scale).backward()
    (F.cross_entropy(x.half().double() @ exact.t(), target) * scale).backward()
    return weight.grad.double(), exact.grad


def test_float16_keeps_the_gradients_of_rare_classes_under_a_loss_scale(backend):
    logits = -2 * torch.arange(1, 32_001).log()
    target = torch.zeros(4, dtype=torch.int64)
    grad, exact = scaled_gradients(torch.ones(4, 1), logits[:, None], target, 65_536)
    torch.testing.assert_close(grad, exact, atol=0, rtol=0.03)


@pytest.mark.parametrize("second_half", [40, -40], ids=["adding up", "cancelling"])
def test_float16_sums_over_rows_do_not_overflow(backend, monkeypatch, second_half):
    monkeypatch.setattr(products, "extension_is_faster", lambda *product: False)
    x, target = torch.full((16_384, 1), 40.0), torch.arange(16_384) % 2
    x[8192:] = second_half
    target[target == 1] = torch.randint(1, 16, (8192,))
    scale = 1024 if second_half > 0 else 32_768
    grad, exact = scaled_gradients(x, torch.zeros(16, 1), target, scale)
    torch.testing.assert_close(grad, exact, atol=exact.abs().max() / 100, rtol=0)


def test_bfloat16_and_float32_take_three_products(backend, dtype, monkeypatch):
    """Float16 takes a fourth: its gradients must wait for the loss scale."""
    calls = []
    for name in ("product", "wide_product", "add_product"):
        monkeypatch.setattr(products, name, counted(getattr(products, name), calls))
    x, weight = (torch.randn(6, 8, dtype=dtype, requires_grad=True) for _ in range(2))
    tk.linear_cross_entropy(x, weight, torch.arange(6)).backward()
    assert len(calls) == (0 if backend == "torch" else 4 if dtype == torch.float16 else 3)


def counted(function, calls):
    def call(*args, **kwargs):
        count = len(calls)
        result = function(*args, **kwargs)
        calls[count:] = [function]  # a product within a product is the same one
        return result

    return call


def test_backward_twice(backend):
    x, weight = torch.randn(6, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    target, logits = torch.randint(5, (6,)), x @ weight.t()
    loss = tk.cross_entropy(logits, target) + tk.cross_entropy(logits, target.flip(0))
    loss = loss + 3 * tk.linear_cross_entropy(x, weight, target)
    first, second = (torch.autograd.grad(loss, (x, weight), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert torch.equal(logits, x @ weight.t())


@pytest.mark.parametrize("wrong", [5, -1, 2**40])
def test_a_target_out_of_range_is_an_error(backend, wrong):
    logits, target = torch.randn(2, 5), torch.tensor([0, wrong])
    if logits.is_cuda:
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    with pytest.raises(Exception, match=r"[Tt]arget .*out of bounds"):
        tk.cross_entropy(logits, target, torch.ones(5))


def test_probabilities_and_higher_weights_form_the_logits(device):
    x, weight, soft = torch.randn(6, 4), torch.randn(5, 3, 4), torch.rand(6, 5)
    logits, target = F.linear(x, weight.flatten(0, 1)).view(6, 5, 3), torch.randint(5, (6, 3))
    torch.testing.assert_close(
        tk.linear_cross_entropy(x, weight, target), F.cross_entropy(logits, target)
    )
    expected = F.cross_entropy(logits[:, :, 0], soft)
    torch.testing.assert_close(tk.linear_cross_entropy(x, weight[:, 0], soft), expected)
