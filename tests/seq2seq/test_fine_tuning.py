"""`train --from`, with a Hugging Face model and with one of ours."""

import json
import signal
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

from tests.seq2seq import tiny_pretrained
from tests.seq2seq.test_training import (
    before_step,
    digests,
    press_ctrl_c,
    signals_raise,  # noqa: F401
)
from transformer_kernels.errors import ArgumentError, InputError
from transformer_kernels.seq2seq import checkpoint, text, training
from transformer_kernels.seq2seq.translator import Translator

PAIRS = tiny_pretrained.PAIRS
SOURCES, TARGETS = [pair.source for pair in PAIRS[:8]], [pair.target for pair in PAIRS[:8]]
HERE = Path(__file__).parent


def train(folder, start, pairs=PAIRS, **options):
    options = {"epochs": 1, "batch_tokens": 400, "checkpoint_steps": 4, "warmup_steps": 2} | options
    return training.train(pairs, folder, start_from=start, device="cpu", quiet=True, **options)


def likelihood(translator, targets=TARGETS):
    return sum(scored.log_probability for scored in translator.score(SOURCES, targets))


@pytest.mark.parametrize("family", ["t5", "bart", "pegasus"])
def test_it_learns_and_transformers_opens_the_folder(pretrained, family, tmp_path):
    before = likelihood(Translator.load(pretrained(family), prefix="copy:"))
    tuned = train(tmp_path, pretrained(family), prefix="copy:", learning_rate=0.01)
    assert likelihood(tuned) > 0.9 * before
    model, tokenizer = tiny_pretrained.load_stock(tmp_path)
    inputs = tokenizer(f"copy: {SOURCES[0].text}", text_target=TARGETS[0].text, return_tensors="pt")
    (scored,) = Translator.load(tmp_path).score(SOURCES[:1], TARGETS[:1])
    assert scored.score == pytest.approx(-model(**inputs).loss.item(), rel=1e-4)
    assert not model.generation_config.min_length  # it suited the old data


def test_no_learning_leaves_the_model_as_it_was(pretrained, tmp_path):
    tuned = train(tmp_path, pretrained("bart"), learning_rate=0, epochs=0.1)
    assert likelihood(tuned) == likelihood(Translator.load(pretrained("bart")))


def test_an_interrupted_run_resumes_bit_for_bit(pretrained, tmp_path, monkeypatch):
    options = {"prefix": "copy:", "word_dropout": 0.1, "average": 2}
    train(tmp_path / "whole", pretrained("t5"), **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch, 5, press_ctrl_c)
        train(tmp_path / "broken", pretrained("t5"), **options)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with pytest.raises(ArgumentError, match="prefix was 'copy:'"):
        train(tmp_path / "broken", None, resume=True, prefix="short:")
    train(tmp_path / "broken", pretrained("t5"), resume=True)
    assert digests(tmp_path / "broken") == digests(tmp_path / "whole")


@pytest.mark.parametrize("failing", ["weights-", "checkpoint.json", "config.json"])
def test_a_failed_save_leaves_a_whole_model(pretrained, tmp_path, monkeypatch, failing):
    old, write = train(tmp_path, pretrained("t5"), epochs=0.1), checkpoint.write_whole

    def write_or_fail(path, content):
        if path.name.startswith(failing):
            raise OSError("no room")
        write(path, content)

    monkeypatch.setattr(checkpoint, "write_whole", write_or_fail)
    with pytest.raises(OSError, match="no room"):
        train(tmp_path, pretrained("bart"), epochs=0.1, overwrite=True)
    left = Translator.load(tmp_path)
    if failing == "config.json":  # the index had been replaced
        assert left.model.network.config.model_type == "bart"
    else:
        assert likelihood(left) == likelihood(old)


def test_no_file_of_the_user_is_replaced(pretrained, tmp_path):
    before = {path: path.read_bytes() for path in pretrained("t5").iterdir()}
    with pytest.raises(InputError, match=r"config\.json: would be replaced"):
        train(pretrained("t5"), pretrained("t5"), overwrite=True)
    assert {path: path.read_bytes() for path in pretrained("t5").iterdir()} == before
    train(tmp_path, pretrained("t5"), epochs=0.1)
    (tmp_path / "notes.txt").touch()
    train(tmp_path, HERE / "format-1", epochs=0.1, overwrite=True)
    kinds = {path.name.split("-")[0] for path in tmp_path.iterdir()}
    assert kinds == {"checkpoint.json", "notes.txt", "tokenizer", "training", "weights"}


def test_one_of_ours_goes_on_with_new_data(tmp_path, run):
    start, twice = Translator.load(HERE / "format-1"), []
    for source, target, _ in PAIRS:
        twice.append(text.Pair(source, target._replace(text=f"no {target.text}")))
    (tmp_path / "new.tsv").write_text("".join(f"{a.text}\t{b.text}\n" for a, b, _ in twice))
    files = ("--data", tmp_path / "new.tsv", "--output", tmp_path / "tuned")
    run("train", "--from", HERE / "format-1", *files, "--batch-tokens", 300, "--dropout", 0)
    tuned, targets = Translator.load(tmp_path / "tuned"), [pair.target for pair in twice[:8]]
    assert likelihood(tuned, targets) > 0.5 * likelihood(start, targets)
    assert tuned.model.options == start.model.options
    assert json.loads((tmp_path / "tuned/checkpoint.json").read_text())["format_version"] == 1


def test_the_default_rate_follows_the_size_of_the_weights(pretrained, tmp_path):
    train(tmp_path, pretrained("bart"), epochs=0.1)
    assert checkpoint.Checkpoint(tmp_path).training["settings"]["learning_rate"] == 0.0003


def test_dropout_reaches_the_model(pretrained):
    for family in ("t5", "bart"):
        translator = Translator.load(pretrained(family))
        model, ids = translator.model.train(), translator.padded([[5, 6, 7, 2]])
        model.set_dropout(0.0)
        assert torch.equal(model(ids, ids), model(ids, ids))
        model.set_dropout(0.5)
        assert not torch.equal(model(ids, ids), model(ids, ids))


def test_mistakes_get_one_line(pretrained, run, tmp_path):
    (tmp_path / "a.tsv").write_text("ka 4\tka\n")
    data = ("--data", tmp_path / "a.tsv")
    mistakes = {
        "give the pairs to train on": ("--from", pretrained("t5")),
        "d_model is that of the model": ("--from", pretrained("t5"), *data, "--d-model", 8),
        "max_length is that of": ("--from", HERE / "format-1", *data, "--max-length", 8),
        "at most this model's 64": ("--from", pretrained("bart"), *data, "--max-length", 65),
        "holds no model": ("--from", tmp_path, *data),
    }
    for message, args in mistakes.items():
        error = run("train", *args, "--output", tmp_path / "out", status=1)
        assert message in error.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_a_folder_of_format_2_opens_whole():
    """Never write it again: it stands for what users have stored."""
    stored = Translator.load(HERE / "format-2")
    (scored,) = stored.score(["ka 4 le mi"], ["ka le mi"])
    assert stored.prefix == "copy:" and stored.target_lengths.longest == 9
    assert scored.log_probability == pytest.approx(-4.62502, abs=1e-3)
