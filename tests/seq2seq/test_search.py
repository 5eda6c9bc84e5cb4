"""N-best lists, scores, prefixes and n-gram blocking, on token ids."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from .test_model import small_model, sources

pytestmark = pytest.mark.usefixtures("device")

SEARCHES = [{}, {"num_beams": 3}, {"do_sample": True}]


def rows(ids):
    return [row[row != 0].tolist() for row in ids]


def repeats(tokens, size):
    ngrams = [tuple(tokens[i : i + size]) for i in range(len(tokens) - size + 1)]
    return len(ngrams) != len(set(ngrams))


def test_log_probabilities_are_those_of_the_logits():
    model = small_model()
    target = torch.tensor([[1, 4, 5, 2], [1, 2, 0, 0], [1, 7, 2, 0], [1, 3, 3, 3]])
    exact = model(sources(), target[:, :-1]).log_softmax(2).gather(2, target[:, 1:, None])[..., 0]
    found = model.log_probabilities(sources(), target)
    torch.testing.assert_close(found, exact * (target[:, 1:] != 0))


@pytest.mark.parametrize(("prefix", "size"), [([], 0), ([4], 0), ([], 1), ([4, 4], 2)])
def test_a_beam_wide_enough_ranks_all_allowed_sequences(prefix, size):
    model, source = small_model(vocabulary=6), sources()[:1]
    endings = [[*w, 2] for length in range(3) for w in itertools.product((3, 4, 5), repeat=length)]
    endings += map(list, itertools.product((3, 4, 5), repeat=3))
    allowed = [prefix + end for end in endings if not (size and repeats(prefix + end, size))]
    target = torch.tensor([[1, *tokens] + [0] * (5 - len(tokens)) for tokens in allowed])
    logits = model(source.expand(len(allowed), -1), target[:, :-1])[..., 2:]
    losses = F.cross_entropy(logits.mT, target[:, 1:] - 2, ignore_index=-2, reduction="none")
    order = (losses.sum(1) / (target[:, 1:] != 0).sum(1)).argsort().tolist()

    options = {"prefix_ids": torch.tensor([prefix]).long(), "no_repeat_ngram_size": size}
    found = model.generate(source, 3, num_beams=45, num_return_sequences=45, **options)
    assert rows(found) == [allowed[i] for i in order] + [[]] * (45 - len(allowed))


def test_the_first_of_the_n_best_is_the_best():
    model = small_model()
    lists = rows(model.generate(sources(), 7, num_beams=4, num_return_sequences=3))
    assert lists[::3] == rows(model.generate(sources(), 7, num_beams=4))
    assert lists[3:6] == rows(model.generate(sources()[1:2], 7, 0, 4, num_return_sequences=3))


@pytest.mark.parametrize("options", [*SEARCHES, {"do_sample": True, "num_return_sequences": 2}])
def test_each_output_continues_its_own_prefix(options):
    prefixes = torch.tensor([[7, 7, 7], [0, 0, 0], [3, 0, 0], [11, 5, 0]])
    found = small_model().generate(sources(), 3, 3, prefix_ids=prefixes, **options)
    wanted = prefixes.repeat_interleave(options.get("num_return_sequences", 1), 0)
    for prefix, tokens in zip(rows(wanted), rows(found), strict=True):
        assert (tokens[:-3], 2 in tokens) == (prefix, False)


@pytest.mark.parametrize("beams", [1, 3])
def test_the_cache_and_the_batch_change_no_constrained_token(beams):
    model, prefixes = small_model(), torch.tensor([[7, 7, 7], [0, 0, 0], [3, 0, 0], [11, 5, 0]])
    options = {"num_beams": beams, "no_repeat_ngram_size": 2}
    together = model.generate(sources(), 6, prefix_ids=prefixes, **options)
    for source, prefix, tokens in zip(sources(), prefixes, rows(together), strict=True):
        alone = model.generate(source[None], 6, prefix_ids=prefix[None], use_cache=False, **options)
        assert rows(alone) == [tokens]
    assert rows(together)[0][:3] == [7, 7, 7]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("options", SEARCHES)
def test_no_ngram_comes_twice(size, options):
    model, options = small_model(vocabulary=33), options | {"temperature": 0.05}
    assert any(repeats(row, size) for row in rows(model.generate(sources(), 30, 30, **options)))
    found = rows(model.generate(sources(), 30, 30, no_repeat_ngram_size=size, **options))
    assert all(len(row) == 30 and not repeats(row, size) for row in found)


def test_a_prefix_leaves_the_output_within_max_length():
    prefixes = torch.full((4, 4), 5)
    found = small_model(max_length=5).generate(sources(), 5, 5, 2, prefix_ids=prefixes)
    assert found.shape == (4, 5)


def test_bad_options_are_refused():
    model = small_model(max_length=12)
    mistakes = {
        r"shape \(1, length\)": {"prefix_ids": torch.tensor([[3], [4]])},
        "must be integers": {"prefix_ids": torch.tensor([[3.0]])},
        "without bos_id": {"prefix_ids": torch.tensor([[1, 3]])},
        "from 0 to 11": {"prefix_ids": torch.tensor([[12]])},
        "padded on the right": {"prefix_ids": torch.tensor([[0, 3]])},
        "shorter than max_length": {"prefix_ids": torch.full((1, 12), 3)},
        "at least 0": {"no_repeat_ngram_size": -1},
        "might be blocked": {"no_repeat_ngram_size": 1, "min_new_tokens": 10},
        "from 1 to num_beams": {"num_beams": 2, "num_return_sequences": 3},
    }
    for message, options in mistakes.items():
        with pytest.raises(ValueError, match=message):
            model.generate(sources()[:1], 12, **options)
