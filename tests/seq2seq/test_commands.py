import io
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

for module in ("tokenizers", "safetensors", "tqdm", "sacrebleu", "rouge_score", "matplotlib"):
    pytest.importorskip(module)

from transformer_kernels.cli import main  # noqa: E402
from transformer_kernels.seq2seq import analysis, scores, text, translator, vocabulary  # noqa: E402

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


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "ka\rle\nmi no\n"), ("a.jsonl", '{"source": "ka le"}\n{"source": "mi no"}\n')],
)
def test_translate_reads_the_sentences_of_a_file(tmp_path, capsys, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert run(capsys, "translate", MODEL, "--input", tmp_path / name) == "ka le\nmi no\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--data", ""), "data is empty"),
        (("--source", "", "--target", ""), "source is empty"),
        (("--source-field", "en"), "give the pairs"),
        (("--minutes", 1e-5), "setting up took"),
    ],
)
def test_a_slip_does_not_replace_the_model(tmp_path, capsys, monkeypatch, options, message):
    few = text.noisy_copy_pairs(100)
    monkeypatch.setattr(text, "noisy_copy_pairs", lambda *args: few)
    folder = shutil.copytree(MODEL, tmp_path / "model")
    assert message in run(capsys, "train", "--output", folder, "--overwrite", *options, status=1)
    assert [(p.name, p.read_bytes()) for p in sorted(folder.iterdir())] == [
        (p.name, p.read_bytes()) for p in sorted(Path(MODEL).iterdir())
    ]


def test_output_that_does_not_fit_the_disk_is_a_failure(tmp_path):
    (tmp_path / "in.txt").write_text("ka le mi\n" * 20)
    program = (
        "import resource, sys; from transformer_kernels.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); sys.exit(main())"
    )
    command = [sys.executable, "-B", "-c", program, "translate", MODEL, "--device=cpu"]
    with (tmp_path / "out.txt").open("wb") as out:
        done = subprocess.run(
            [*command, "--input", tmp_path / "in.txt"],
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )
    assert (tmp_path / "out.txt").stat().st_size == 100
    assert done.returncode == 1
    assert done.stderr.endswith("File too large\n")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--length-penalty=nan", "length_penalty must be"),
        ("--length-penalty=1000", "length_penalty must be"),
        ("--temperature=nan", "finite temperature"),
        ("--top-p=nan", "top_p"),
        ("--beams=1000000", "num_beams must be from 1 to 1000"),
        ("--beams=0", "num_beams must be"),
        (f"--max-new-tokens={10**30}", "max_new_tokens must be"),
    ],
)
def test_wild_search_options_are_refused(tmp_path, capsys, option, message):
    (tmp_path / "in.txt").write_text("ka le")
    args = ("translate", MODEL, "--input", tmp_path / "in.txt", option)
    assert message in run(capsys, *args, status=1)


@pytest.mark.parametrize("options", [{"temperature": 1e-300}, {"top_p": 1e-300}])
def test_sampling_at_its_extremes_is_greedy(options):
    found = translator.Translator.load(MODEL).translate(["ka 4 le"], do_sample=True, **options)
    assert found == ["ka le"]


def test_wide_beams_go_in_small_batches(monkeypatch):
    stored, sizes = translator.Translator.load(MODEL), []
    generate = stored.model.generate

    def counted(source, *args, **options):
        sizes.append(len(source))
        return generate(source, *args, **options)

    monkeypatch.setattr(stored.model, "generate", counted)
    assert stored.translate(["ka 4 le"] * 3, num_beams=500) == ["ka le"] * 3
    assert sizes == [1, 1, 1]


def test_a_huge_line_is_refused_before_any_work(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(vocabulary.Vocabulary, "learn")
    monkeypatch.delattr(translator.Translator, "translate")
    (tmp_path / "a.tsv").write_text("ka.\tka.\nle.\t" + "le" * 1_500_000)
    for args in (("train", "--output", tmp_path / "model"), ("evaluate", MODEL)):
        assert "line 2: longer than" in run(capsys, *args, "--data", tmp_path / "a.tsv", status=1)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("beams", [1, 5])
def test_a_cut_output_is_reported(caplog, beams):
    stored = translator.Translator.load(MODEL)
    found = stored.translate(["no ku", "ka le mi no ku"], max_new_tokens=3, num_beams=beams)
    assert found == ["no ku", "ka le mi"]
    (message,) = caplog.messages
    assert message.startswith("line 2: the output was cut at the limit of 3 tokens")


def test_control_characters_are_drawn_as_escapes(tmp_path):
    tokens = ["a\x01", "\uffff<"]
    figure = analysis.AttentionMap(torch.eye(2)[None, None], tokens, tokens).plot(
        tmp_path / "a.svg"
    )
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert [x.get_text() for x in figure.axes[0].get_xticklabels()] == [r"a\x01", r"\uffff<"]
