import io
import math
import re
from pathlib import Path

import pytest
import torch

for module in ("tokenizers", "safetensors", "tqdm", "sacrebleu", "rouge_score", "matplotlib"):
    pytest.importorskip(module)

from transformer_kernels.cli import main  # noqa: E402
from transformer_kernels.seq2seq import analysis, scores, text, translator  # noqa: E402

MODEL = str(Path(__file__).parent / "format-1")  # trained on the easy copying task


def run(capsys, *args, status=0):
    assert main([str(arg) for arg in args]) == status
    out, error = capsys.readouterr()
    return error if status else out


def test_train_with_no_files_learns_to_copy(tmp_path, capsys):
    out = run(capsys, "train", "--output", tmp_path, "--epochs", 1.5, "--d-model", 32)
    assert float(re.search(r"BLEU +(\S+)", out)[1]) > 80


@pytest.mark.parametrize("command", ["translate", "summarize"])
def test_one_line_out_for_each_line_in(capsys, monkeypatch, command):
    data = "\ufeffka 4 le mi\r\n\r\nno\u2028ku\n \n".encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert run(capsys, command, MODEL) == "ka le mi\n\nno ku\n\n"


def test_json_input_and_sampling(tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"text": "ka 4 le"}\n\n')
    options = ("--input", tmp_path / "in.jsonl", "--field", "text", "--top-k", 1)
    assert run(capsys, "summarize", MODEL, *options) == "ka le\n\n"


def test_mistakes_get_one_line(tmp_path, capsys):
    long = tmp_path / "long.txt"
    long.write_text("ka\n" + "ka " * 2000)
    mistakes = {
        "long.txt, line 2: longer than": ("translate", MODEL, "--input", long),
        "absent: No such file": ("translate", MODEL, "--input", tmp_path / "absent"),
        "holds no model": ("profile", tmp_path),
        "both --source and --target": ("train", "--source", long),
        "dropout must be from 0 to 1": ("train", "--output", tmp_path, "--dropout", 2),
        "layer must be from 1 to": ("attention", MODEL, "--text", "ka", "--layer", 9),
        "device 'abacus'": ("profile", MODEL, "--device", "abacus"),
    }
    for message, args in mistakes.items():
        (line,) = run(capsys, *args, status=1).splitlines()
        assert message in line
    assert run(capsys, "translate", MODEL, "--input", long, "--truncate").count("\n") == 2


def test_evaluate(tmp_path, capsys):
    (tmp_path / "test.tsv").write_text("ka 4 le mi no\tka le mi no\n")
    assert run(capsys, "evaluate", MODEL, "--data", tmp_path / "test.tsv").count("100.00") == 6


def test_rouge_takes_the_best_reference():
    line = text.Line("", "")
    found = scores.score(["a b c d"], [text.Pair(line, line, ("x", "a b y z"))])
    assert (found["ROUGE-1"], found["ROUGE-2"], found["exact"]) == pytest.approx((50, 100 / 3, 0))


def test_heat_maps_have_the_right_tokens_on_each_axis(tmp_path):
    cross = analysis.attention_maps(translator.Translator.load(MODEL), "ka 4 le mi")["cross"]
    axes = cross.plot(tmp_path / "map.png", layer=1, head=1).axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["ka", "4", "le", "mi", "</s>"]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["ka", "le", "mi", "</s>"]
    assert axes.images[0].get_array().shape == (4, 5)


def test_tokens_are_drawn_literally(tmp_path):
    tokens = ["$x$", r"$\nonsense$"]
    figure = analysis.AttentionMap(torch.eye(2)[None, None], tokens, tokens).plot(
        tmp_path / "map.svg"
    )
    assert not any(label.get_parse_math() for label in figure.axes[0].get_xticklabels())


def test_statistics_of_two_heads_that_disagree_wholly():
    found = analysis.AttentionMap(torch.eye(2).view(1, 2, 1, 2), ["a"], ["b", "c"]).statistics()
    assert [value.item() for value in found.values()] == pytest.approx([0, 0.5, math.log(2)])


def test_attention_and_profile(tmp_path, capsys):
    assert "cross" in run(
        capsys, "attention", MODEL, "--text", "ka le", "--output", tmp_path / "a.png"
    )
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    rows = run(capsys, "profile", MODEL, "--lengths", 4, 9, "--new-tokens", 2).splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["4", "9"]
