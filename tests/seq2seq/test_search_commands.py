"""N-best lists, scores, prefixes, n-gram blocking and int8, on text."""

import json

import pytest
import torch

from .test_commands import MODEL, run, translator

SEARCHES = [("--beams", 1), ("--beams", 3), ("--temperature", 0.5)]


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


def records(out):
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.parametrize(
    "options", [(), ("--top-k", 5), ("--max-new-tokens", 2), ("--target-prefix", 'é ||| "</s>')]
)
def test_n_best_scores_are_those_of_the_pairs(capsys, write, options):
    source, penalty = write("in.txt", "ka 4 le mi\n\nno ku\n"), ("--length-penalty", 0.6)
    out = run(capsys, "translate", MODEL, "--input", source, "--n-best", 3, *penalty, *options)
    found = records(out)
    assert [each["input"] for each in found] == [1, 1, 1, 2, 3, 3, 3]
    assert found[0]["score"] >= found[1]["score"] >= found[2]["score"]
    again = records(run(capsys, "score", MODEL, "--data", write("out.jsonl", out), *penalty))
    for first, second in zip(found, again, strict=True):
        assert first | {"input": second["input"]} == pytest.approx(second, abs=1e-4)
    if "--target-prefix" in options:
        assert found[0]["target"].startswith('é ||| "</s>')
        assert "é" in out


def test_n_best_outputs_differ_and_start_with_the_translation():
    model, texts = translator.Translator.load(MODEL), ["ka 4 le mi", "no ku 7 ma me"]
    for best, found in zip(model.translate(texts), model.n_best(texts, 8), strict=True):
        assert found[0].text == best
        assert len({each.text for each in found}) == 8
    assert model.n_best([], 2) == model.score([], []) == []


def test_a_score_is_the_models_log_probability():
    model = translator.Translator.load(MODEL, "cpu")
    right, wrong = model.score(["ka 4 le"] * 2, ["ka le", "le ka mi"])
    source, target = model.vocabulary.encode(translator.as_lines(["ka 4 le", wrong.text]), 9, False)
    loss = model.model.loss(torch.tensor([source]), torch.tensor([[1, *target]]), 0.0).item()
    assert wrong[1:] == pytest.approx((-loss, -4 * loss, 4), rel=1e-5)
    assert right.score > wrong.score + 1


def test_score_keeps_the_place_of_blank_lines(capsys, write):
    files = "--source", write("a", "ka\n\nle\nmi\n"), "--target", write("b", "ka\n\n\nmi\n")
    found = records(run(capsys, "score", MODEL, *files))
    assert [each["source"] for each in found] == ["ka", "", "le", "mi"]
    assert [each["target"] for each in found] == ["ka", "", "", "mi"]


@pytest.mark.parametrize("search", SEARCHES)
def test_each_line_has_its_own_prefix(capsys, write, search):
    pairs = [("ka le mi no ku", "nu nu"), ("", ""), ("ma 3 me", ""), ("ko", "li")]
    source = write("in.txt", "".join(f"{s}\n" for s, _ in pairs))
    prefixes = write("starts.txt", "\ufeff" + "".join(f"{p}\r\n" for _, p in pairs) + "\r\n")
    table = write("in.csv", "source,start\n" + "".join(f"{s},{p}\n" for s, p in pairs))
    lines = write("in.jsonl", "".join(json.dumps({"source": s, "p": p}) + "\n" for s, p in pairs))
    for options in (
        (source, "--target-prefix-file", prefixes),
        (table, "--target-prefix-field", "start"),
        (lines, "--target-prefix-field", "p"),
    ):
        found = run(capsys, "translate", MODEL, "--input", *options, *search).splitlines()
        assert (found[0][:5], found[1], found[2], found[3][:2]) == ("nu nu", "", "ma me", "li")


@pytest.mark.parametrize("search", SEARCHES)
def test_repeats_are_blocked(capsys, write, search):
    command = ("translate", MODEL, "--input", write("in.txt", "ka le mi ka le\n"), *search)
    assert run(capsys, *command).count("ka le") == 2
    assert run(capsys, *command, "--no-repeat-ngram-size", 2).count("ka le") <= 1


def test_int8_scores_are_close_but_not_equal(capsys, write, tmp_path):
    # The layers of MODEL are too narrow to be quantised.
    model, pairs = tmp_path / "model", write("pairs.tsv", "ka 4 le mi\tka le mi\n")
    run(
        capsys,
        "train",
        "--data",
        write("train.tsv", "ka 4 le mi\tka le mi\n" * 60),
        "--output",
        model,
        "--epochs",
        2,
        "--d-model",
        64,
        "--num-layers",
        1,
    )
    for command in (
        ("score", model, "--data", pairs),
        ("translate", model, "--input", pairs, "--field", 1, "--n-best", 1, "--max-new-tokens", 8),
    ):
        (exact,), (rounded,) = (records(run(capsys, *command, *f)) for f in ((), ("--int8",)))
        assert rounded["target"] == exact["target"]
        assert 1e-5 < abs(rounded["score"] - exact["score"]) < 0.05


def test_mistakes_get_one_line(capsys, write):
    source, long = write("in.txt", "ka\nle\n"), write("long.txt", "ka\n" + "ka " * 2000)
    translate = ("translate", MODEL, "--input", source)
    mistakes = {
        "from 1 to 1000 outputs, not 0": (*translate, "--n-best", 0),
        "at least 4 beams, not 2": (*translate, "--n-best", 4, "--beams", 2),
        "at least 0": (*translate, "--no-repeat-ngram-size", -1),
        "one.txt has 1 lines": (*translate, "--target-prefix-file", write("one.txt", "ka\n")),
        "long.txt, line 2: longer than": (*translate, "--target-prefix-file", long),
        "the prefix: longer than": (*translate, "--target-prefix", "ka " * 2000),
        "give --source and --target": ("score", MODEL),
        "line 2: longer than": ("score", MODEL, "--source", source, "--target", long),
    }
    for message, args in mistakes.items():
        (line,) = run(capsys, *args, status=1).splitlines()
        assert message in line
    model = translator.Translator.load(MODEL)
    with pytest.raises(ValueError, match="2 texts, but 1 prefixes"):
        model.translate(["ka", "le"], prefixes=["ka"])
    with pytest.raises(TypeError, match="prefix 2 is NoneType"):
        model.translate(["ka", "le"], prefixes=["ka", None])
    with pytest.raises(ValueError, match="2 sources, but 1 targets"):
        model.score(["ka", "le"], ["ka"])
