"""The accuracy rule: against float64, at most twice plain torch's error, plus one rounding."""

import numpy as np
import torch

SEED = 1234


def array(tensor):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    tensor = tensor.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def tensor(values, dtype):
    return torch.as_tensor(np.ascontiguousarray(values)).to(dtype)


def dropout_seed():
    """The seed that the first op after `torch.manual_seed(SEED)` draws."""
    torch.manual_seed(SEED)
    return torch.randint(2**63 - 1, ()).item()


def assert_accurate(ours, plain, exact, name="result", magnitude=0.0):
    """Holds the largest error to the rule, and the error's norm, which shows a small bias.

    `magnitude` is the size of the terms that each entry is the difference of, if they cancel.
    """
    assert ours.shape == exact.shape, name
    assert ours.dtype == plain.dtype, name
    if exact.size == 0:
        return
    error, plain_error = (np.abs(array(t) - exact) for t in (ours, plain))
    limits = torch.finfo(ours.dtype)
    rounding = limits.eps * np.maximum(np.abs(exact), np.maximum(magnitude, limits.tiny))
    for measure, size in (("largest error", np.max), ("error's norm", np.linalg.norm)):
        found, allowed = size(error), 2 * size(plain_error) + size(rounding)
        assert found <= allowed, (
            f"{name}: {measure} {found:.3g}, allowed {allowed:.3g}, of {size(np.abs(exact)):.3g}"
        )


def run(function, inputs, upstream):
    """The outputs, and then the gradient of each input that is a float tensor."""
    leaves = [
        t.detach().requires_grad_() if t is not None and t.is_floating_point() else t
        for t in inputs
    ]
    before = [None if t is None else t.clone() for t in inputs]
    torch.manual_seed(SEED)
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sources = [t for t in leaves if t is not None and t.requires_grad]
    grads = torch.autograd.grad(outputs, sources, upstream)
    for now, then in zip(inputs, before, strict=True):
        torch.testing.assert_close(now, then, rtol=0, atol=0, equal_nan=True, msg="input changed")
    return [*outputs, *grads]


def assert_all_accurate(ours, plain, exact, inputs, upstream, magnitudes=None):
    """`exact` names the float64 outputs and gradients, in the order that `run` gives them.

    `magnitudes` gives, by name, the `magnitude` of those whose terms cancel.
    """
    results = zip(run(ours, inputs, upstream), run(plain, inputs, upstream), exact, strict=True)
    for our_result, plain_result, name in results:
        magnitude = (magnitudes or {}).get(name, 0.0)
        assert_accurate(our_result, plain_result, np.asarray(exact[name]), name, magnitude)
