import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk
from transformer_kernels import reference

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

    def exact(logits):
        args = (logits, array(target), weights, smoothing, 1)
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
