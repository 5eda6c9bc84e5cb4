"""`transformer-kernels bench`, and the parts of `benchmarks/` that time nothing."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from benchmarks.harness import onednn
from benchmarks.harness import report as suite_report
from transformer_kernels.backends import cpp
from transformer_kernels.bench import comparison, kernels, row_cases, timing
from transformer_kernels.cli import main

ROOT = Path(__file__).parents[1]
PNG = b"\x89PNG"


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparison, "_SECONDS", 0)
    monkeypatch.setattr(kernels, "_SECONDS_A_CASE", 0)
    monkeypatch.setattr(timing, "_SECONDS_A_TURN", 1e-6)
    monkeypatch.setattr(timing, "_SECONDS_OF_SPINNING", 0)
    monkeypatch.setattr("gc.collect", lambda: 0)  # slow beside transformers, and only for memory


@pytest.fixture
def cases(monkeypatch):
    """`tests/test_installs.py` runs the real ones."""
    chosen = [("softmax", partial(row_cases.masked_softmax, shape=(320, 64)))]
    monkeypatch.setattr(kernels, "_cases", lambda device: chosen)
    return chosen


def test_kernels(cases, capsys, tmp_path):
    assert main(["bench", "--device", "cpu"]) == 0
    (path,) = tmp_path.glob("bench-*.json")
    (record,) = json.loads(path.read_text())["records"]
    assert set(record["seconds"]) == {"ours", "torch", "NumPy"}
    assert path.with_suffix(".png").read_bytes().startswith(PNG)
    out, err = capsys.readouterr()
    assert "masked softmax (320, 64), float32" in out
    assert "0/1" in err


def test_an_interrupt_keeps_what_was_measured(cases, capsys):
    def interrupt(timer):
        raise KeyboardInterrupt

    cases.append(("next", interrupt))
    assert main(["bench", "--device", "cpu", "--output", "new/a.json"]) == 130
    assert "masked softmax" in Path("new/a.json").read_text()
    assert "masked softmax" in capsys.readouterr().out


def test_a_wrong_kernel_gets_no_time_and_replaces_nothing(cases, capsys, monkeypatch):
    monkeypatch.setattr(cpp, "softmax_forward", lambda out, *args: out.fill_(1))
    Path("a.json").write_text("earlier")
    assert main(["bench", "--device", "cpu", "--output", "a.json", "--overwrite"]) == 1
    assert "torch differs from ours" in capsys.readouterr().err
    assert Path("a.json").read_text() == "earlier"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    words = tokenizers.models.WordLevel({w: n for n, w in enumerate("? ! a dog runs".split())}, "?")  # noqa: SIM905
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="!")
    sizes = {"vocab_size": 8, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    for name, auto, family, options in (
        ("bert", "AutoModel", "bert", {"intermediate_size": 32}),
        ("bare", "AutoModel", "bert", {"intermediate_size": 32}),
        ("llama", "AutoModelForCausalLM", "llama", {"intermediate_size": 32}),
        ("t5", "AutoModelForSeq2SeqLM", "t5", {"d_ff": 32, "num_decoder_layers": 1}),
    ):
        options |= {"decoder_start_token_id": 0} if family == "t5" else {}
        config = transformers.AutoConfig.for_model(family, **sizes, **options)
        getattr(transformers, auto).from_config(config).save_pretrained(folder / name)
        if name != "bare":
            tokenizer.save_pretrained(folder / name)
    return folder


@pytest.mark.parametrize("name", ["bert", "llama", "t5"])
def test_model(name, models, capsys):
    Path("text.txt").write_text("\ufeffa dog runs a\r\n\r\na dog\r\n", encoding="utf-8")
    works = ["inference", "training", "generation"][: 2 if name == "bert" else 3]
    options = ["--text", "text.txt", "--batch-size", "2", "--output", "a.json", "--work", *works]
    options += ["--new-tokens", "2"] * (name != "bert")
    assert main(["bench", "--model", str(models / name), *options]) == 0
    records = json.loads(Path("a.json").read_text())["records"]
    assert [record["group"] for record in records] == [f"{name}, {work}" for work in works]
    assert all(record["case"].startswith("2 x 4 tokens, 25% padding") for record in records)
    inference, training, *generation = (record["comparison"] for record in records)
    assert any(line.startswith("fused") for line in inference["report"])
    assert inference["largest_difference"] < 1e-4 * inference["largest_output"]
    assert training["largest_gradient_difference"] < 1e-4 * training["largest_gradient"]
    assert all(each["equal_tokens"] == 1 for each in generation)
    assert "where the accelerated time goes" in capsys.readouterr().out
    assert Path("a.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output taken.json", "taken.png exists"),
        ("--output a.txt", "must name a .json file"),
        ("--output taken.png/a.json", "cannot write to"),
        ("--device tpu", "--device must be one of"),
        ("--text blank.txt", "--text needs --model"),
        ("--model ./missing", "no such folder"),
        ("--model .", "has no config.json"),
        ("--model broken", "cannot be loaded"),
        ("--model {}/bare", "has no tokenizer"),
        ("--model {}/bert --work generation", "cannot generate"),
        ("--model {}/bert --max-length 513", "at most"),
        ("--model {}/llama --work generation --new-tokens 5000", "must be under"),
        ("--model {}/bert --text blank.txt", "has no text"),
        ("--model {}/bert --text missing.txt", "No such file"),
    ],
)
def test_refusals(arguments, message, models, capsys, tmp_path):
    Path("broken").mkdir()
    for name in ("taken.png", "blank.txt", "broken/config.json"):
        Path(name).write_text("\n")
    assert main(["bench", *arguments.format(models).split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.glob("*.json"))


def test_missing_extras_are_named(cases, capsys, monkeypatch, tmp_path):
    for name in ("matplotlib", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    assert main(["bench", "--model", "any"]) == 1
    assert "pip install transformers" in capsys.readouterr().err
    assert main(["bench", "--device", "cpu", "--output", "a.json"]) == 0
    assert "extra [bench]" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_stored_results_give_the_models_plot(tmp_path):
    path = tmp_path / "zen5.json"
    path.write_bytes((ROOT / "benchmarks/results/zen5.json").read_bytes())
    rows = suite_report.model_bars(json.loads(path.read_text())["records"])
    assert rows.keys() == suite_report.MODEL_ROWS.keys()
    suite_report.main(str(path))
    assert (tmp_path / "zen5-models.png").read_bytes().startswith(PNG)


def test_a_heading_selects_its_cases():
    pytest.importorskip("pytest_benchmark")
    options = ["--collect-only", "--only", "attention, forward", "-k", "reading a prompt"]
    command = [sys.executable, "-m", "benchmarks", *options]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    names = {line.split("::")[1].split("[")[0] for line in out.splitlines() if "::" in line}
    assert names == {"bench_forward", "bench_int8_perplexity"}


@pytest.mark.skipif(not onednn.applies(torch.device("cpu"), torch.float32), reason="needs MKL")
def test_onednn_contender_takes_every_product_of_a_layer():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    x = torch.randn(2, 5, 32)
    with torch.no_grad():
        with torch.autograd.profiler.profile() as profile:
            out = onednn.on_onednn(partial(layer, x))()
        torch.testing.assert_close(out, layer(x))
    assert [event.name for event in profile.function_events].count("mkldnn::_linear_pointwise") == 4
