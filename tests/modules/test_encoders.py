"""Each encoder's layout against its stock model."""

import pytest
import torch

from .encoders import TEXT, TOKENS, assert_close, batch_for, fused_runs, gradients, pair


def assert_same(ours, theirs, batch, keep=1):
    found, expected = ours(**batch)[0], theirs(**batch)[0] * keep
    assert_close(found, expected)
    upstream = torch.randn_like(found)
    assert_close(
        *(gradients(m, (o * upstream).sum()) for m, o in ((ours, found), (theirs, expected)))
    )


@pytest.mark.parametrize("name", [*TEXT, "camembert", "electra", "vit"])
def test_every_position_equals_stock(name):
    ours, theirs = pair(name)
    with fused_runs() as runs:
        assert_same(ours, theirs, batch_for(name))
    assert runs == [(2 * 17 if name == "vit" else 33, 6)]


@pytest.mark.parametrize("name", TEXT)
def test_skipped_padding_is_packed_once_and_comes_out_zero(name):
    ours, theirs = pair(name, skip_padding=True)
    for side in ("left", "right"):
        batch = batch_for(name, side)
        with fused_runs() as runs:
            assert_same(ours, theirs, batch, batch["attention_mask"][..., None])
        assert runs == [(TOKENS, 6)]


@pytest.mark.parametrize("name", ["bert", "mpnet", "modernbert"])
def test_padding_between_tokens_keeps_their_distances(name):
    ours, theirs = pair(name, skip_padding=True)
    batch = batch_for(name)
    batch["attention_mask"][0, 2:6] = 0
    assert_same(ours, theirs, batch, batch["attention_mask"][..., None])


@pytest.mark.parametrize("name", ["bert", "distilbert", "mpnet", "modernbert", "vit"])
def test_each_dropout_is_in_its_place(name):
    """At a rate of 1, dropout is not random."""
    ours, theirs = (model.train() for model in pair(name))
    batch, sites = batch_for(name), []
    for modules in zip(ours.modules(), theirs.modules(), strict=True):
        for attribute in ("p", "attention_dropout"):
            if hasattr(modules[0], attribute):
                sites.append((modules, attribute))
    for chosen in sites[:5]:
        for site in sites:
            for module in site[0]:
                setattr(module, site[1], float(site is chosen))
        with fused_runs() as runs:
            assert_close(ours(**batch)[0], theirs(**batch)[0])
        assert runs
