import itertools

import pytest
import torch

from transformer_kernels import reference
from transformer_kernels.seq2seq import Seq2SeqTransformer, sinusoidal_positions

from ..modules.comparison import randomized
from ..support.accuracy import array

pytestmark = pytest.mark.usefixtures("device")


def small_model(vocabulary=12, **options):
    return randomized(Seq2SeqTransformer(12, vocabulary, 16, 2, 2, 24, **options)).eval()


def sources():
    return torch.tensor([[5, 6, 7, 8, 2], [9, 2, 0, 0, 0], [0, 3, 0, 11, 2], [4, 4, 10, 2, 0]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_first": False, "activation": "gelu", "positions": "concatenated"},
        {"tie_embeddings": True, "shared_vocabulary": True},
    ],
)
def test_logits_and_loss_equal_the_reference(options):
    model, target = (
        small_model(**options),
        torch.tensor([[1, 4, 5, 2], [1, 2, 0, 0], [1, 7, 2, 0], [1, 3, 3, 3]]),
    )
    weights = {name: array(value) for name, value in model.state_dict().items()}
    exact = reference.seq2seq_logits(weights, model.options, array(sources()), array(target))
    real = array(target != 0)
    assert array(model(sources(), target))[real] == pytest.approx(exact[real], abs=2e-5)
    loss = reference.seq2seq_loss(exact[:, :-1], array(target[:, 1:]), 0, 0.1)
    assert model.loss(sources(), target).item() == pytest.approx(loss, rel=1e-5)


def test_position_layouts():
    sines, cosines = torch.tensor([1.0, 0.01]).sin(), torch.tensor([1.0, 0.01]).cos()
    torch.testing.assert_close(
        sinusoidal_positions(2, 4)[1], torch.stack([sines, cosines], 1).flatten()
    )
    torch.testing.assert_close(
        sinusoidal_positions(2, 4, "concatenated")[1], torch.cat([sines, cosines])
    )


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"num_beams": 20}, {"min_new_tokens": 4}]
)
def test_the_cache_and_the_batch_change_no_token(norm_first, options):
    model, limits = small_model(norm_first=norm_first).train(), torch.tensor([9, 5, 7, 9])
    together = model.generate(sources(), limits, **options)
    assert model.training
    assert torch.equal(together, model.generate(sources(), limits, use_cache=False, **options))
    for source, limit, row in zip(sources(), limits, together, strict=True):
        alone = model.generate(source[None], int(limit), **options)[0]
        assert row[row != 0].tolist() == alone.tolist()
        assert options.get("min_new_tokens", 1) <= len(alone) <= limit
        assert 2 not in alone[:-1]


def test_greedy_takes_the_likeliest_token():
    model = small_model()
    tokens = model.generate(sources(), 6, min_new_tokens=6)
    logits = model(sources(), torch.cat([torch.ones_like(tokens[:, :1]), tokens[:, :-1]], 1))
    assert torch.equal(logits[..., 3:].argmax(-1) + 3, tokens)


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_beam_wide_enough_finds_the_best_of_all_sequences(penalty):
    model = small_model(vocabulary=6)
    ended = [
        [*words, 2] for length in range(3) for words in itertools.product((3, 4, 5), repeat=length)
    ]
    candidates = [*ended, *map(list, itertools.product((3, 4, 5), repeat=3))]

    def score(source, tokens):
        logits = model(source[None], torch.tensor([[1, *tokens[:-1]]]))[0, :, 2:]
        return (
            logits.log_softmax(1)[range(len(tokens)), [t - 2 for t in tokens]].sum()
            / len(tokens) ** penalty
        )

    found = model.generate(sources(), 3, num_beams=40, length_penalty=penalty)
    for source, row in zip(sources(), found, strict=True):
        assert row[row != 0].tolist() == max(candidates, key=lambda tokens: score(source, tokens))


@pytest.mark.parametrize(("options", "kept"), [({}, 10), ({"top_k": 3}, 3), ({"top_p": 1e-3}, 1)])
def test_sampling_follows_the_distribution(options, kept):
    model, source = small_model(), sources()[:1]
    tokens = model.generate(source.expand(4000, -1), 1, do_sample=True, temperature=2.0, **options)
    best, ids = model(source, torch.tensor([[1]]))[0, 0, 2:].topk(kept)
    shares = tokens.flatten().bincount(minlength=12)[ids + 2] / 4000
    torch.testing.assert_close(shares, (best / 2).softmax(0), atol=0.03, rtol=0)
    assert shares.sum().item() == pytest.approx(1)


@pytest.mark.parametrize("beams", [1, 2])
def test_empty_batches_and_sources(beams):
    model = small_model()
    assert model.generate(sources()[:0], 3, num_beams=beams).shape == (0, 0)
    blank = torch.zeros_like(sources())
    assert torch.equal(
        *(model.generate(blank, 3, num_beams=beams, use_cache=c) for c in (True, False))
    )


def test_lengths_past_the_limit_are_refused():
    model = small_model(max_length=4)
    with pytest.raises(ValueError, match="src_ids is 5 long"):
        model.generate(sources(), 2)
    with pytest.raises(ValueError, match="max_new_tokens"):
        model.generate(sources()[:, :4], 5)
