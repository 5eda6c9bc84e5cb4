"""Architectures that branch on their attention's name; with TK_ALL_ARCHITECTURES=1, all of them."""

import copy
import os

import pytest
import torch

import transformer_kernels as tk

from ..support.backends import operators_run

pytest.importorskip("transformers")

from . import architectures

BRANCHING = ("gemma4_text", "deepseek_v32", "falcon", "bloom")
NAMES = architectures.AUTO_CLASSES if os.environ.get("TK_ALL_ARCHITECTURES") == "1" else BRANCHING


def relative_error(found, expected):
    """NaN in the stock model comes from rows that see no key, where we give zeros."""
    finite = expected.isfinite()
    return ((found - expected)[finite].norm() / expected[finite].norm()).nan_to_num(torch.inf)


@pytest.mark.usefixtures("attention_at_any_size")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_results_equal_the_stock_models(name):
    model = architectures.build(name)
    if model is None and name not in BRANCHING:
        pytest.skip("it cannot be shrunk, or takes neither text nor images alone")
    expected = architectures.stock_results(model)
    tk.accelerate(model)
    for use, stock in expected.items():
        found = use(model)
        if relative_error(found, stock) > 1e-5:  # some random models magnify their own rounding
            exact = use(tk.restore(copy.deepcopy(model)).double())
            assert relative_error(found, exact) <= 4 * relative_error(stock, exact), use.__name__
    if name in BRANCHING:
        assert {architectures.last_logits, architectures.cached} <= set(expected)
        with operators_run() as operators:
            architectures.plain(model)
        assert ("transformer_kernels::attention_forward" in operators) == (name != "bloom")
