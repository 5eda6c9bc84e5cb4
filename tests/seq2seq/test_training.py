import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

for module in ("tokenizers", "safetensors", "tqdm"):
    pytest.importorskip(module)

from transformer_kernels.errors import InputError  # noqa: E402
from transformer_kernels.seq2seq import checkpoint, text, trainer, training, translator, vocabulary  # noqa: E402

PAIRS = text.noisy_copy_pairs(200)
TINY = {
    "d_model": 16,
    "num_layers": 1,
    "dim_feedforward": 16,
    "batch_tokens": 300,
    "epochs": 2,
    "checkpoint_steps": 4,
    "warmup_steps": 2,
}
NOISY = {"word_dropout": 0.1, "word_replacement": 0.1, "curriculum_epochs": 1, "dropout_epochs": 0}


def train(folder, pairs=PAIRS, **options):
    return training.train(pairs, folder, device="cpu", quiet=True, **TINY | options)


def digests(folder):
    return json.loads((folder / "checkpoint.json").read_text())["sha256"]


def before_step(monkeypatch, number, action):
    step = trainer.Trainer.step

    def hooked(self, *args):
        if self.progress.step == number:
            action()
        return step(self, *args)

    monkeypatch.setattr(trainer.Trainer, "step", hooked)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def signals_raise():
    """Even in a background job, whose shell has it ignore SIGINT."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("step", "stop", "saved_step"),
    [
        (1, press_ctrl_c, 2),
        (9, lambda: signal.raise_signal(signal.SIGTERM), 10),
        (10, sys.exit, 8),  # a kill, which leaves the last checkpoint
    ],
)
def test_a_resumed_run_repeats_an_unbroken_one(tmp_path, monkeypatch, step, stop, saved_step):
    train(tmp_path / "whole", **NOISY)
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        before_step(patch, step, stop)
        train(tmp_path / "broken", **NOISY)
    assert checkpoint.Checkpoint(tmp_path / "broken").training["progress"]["step"] == saved_step
    assert digests(tmp_path / "broken") != digests(tmp_path / "whole")
    training.train(PAIRS, tmp_path / "broken", resume=True, device="cpu", quiet=True)
    assert digests(tmp_path / "broken") == digests(tmp_path / "whole")
    assert len(list((tmp_path / "broken").iterdir())) == 4


def test_an_earlier_model_that_validates_better_is_kept(tmp_path):
    train(tmp_path)
    before = digests(tmp_path)
    train(tmp_path, resume=True, epochs=4, learning_rate=10.0)
    assert digests(tmp_path)["training"] != before["training"]
    assert digests(tmp_path)["weights"] == before["weights"]


def test_a_model_is_kept_unless_told(tmp_path):
    train(tmp_path)
    before = digests(tmp_path)
    (tmp_path / "notes.json").write_text("mine")
    with pytest.raises(InputError, match="holds a model already"):
        train(tmp_path)
    with pytest.raises(InputError, match="other data"):
        train(tmp_path, PAIRS[1:], resume=True)
    with pytest.raises(ValueError, match="d_model was 16"):
        train(tmp_path, resume=True, d_model=32)
    assert digests(tmp_path) == before
    train(tmp_path, overwrite=True, seed=1, precision="bf16")
    assert digests(tmp_path) != before
    assert (tmp_path / "notes.json").read_text() == "mine"


@pytest.mark.parametrize("successes", range(7))
@pytest.mark.parametrize(
    "failure", [OSError(errno.ENOSPC, "No space left on device"), SystemExit()]
)
def test_a_full_disk_or_a_kill_during_a_save_leaves_the_last_checkpoint(
    tmp_path, monkeypatch, successes, failure
):
    before, allowed = train(tmp_path, epochs=0.1).model.state_dict(), iter(range(successes))

    def fsync(descriptor):
        if next(allowed, None) is None:
            raise failure

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(type(failure)):
        train(tmp_path, PAIRS[:60], epochs=0.1, overwrite=True, seed=1)
    torch.testing.assert_close(
        translator.Translator.load(tmp_path, "cpu").model.state_dict(), before
    )


def test_divergence_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="diverged"):
        train(tmp_path, learning_rate=1e30)
    assert not (tmp_path / "checkpoint.json").exists()


@pytest.mark.parametrize("pattern", ["weights-*", "tokenizer-*", "checkpoint.json"])
def test_a_damaged_file_is_named(tmp_path, pattern):
    train(tmp_path, epochs=0.1)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{path.name}: damaged"):
        translator.Translator.load(tmp_path)


def test_a_checkpoint_of_format_1_opens():
    stored = translator.Translator.load(Path(__file__).parent / "format-1")
    assert stored.translate(["ka 4 le mi", "no ku"]) == ["ka le mi", "no ku"]


def test_two_processes_train_as_one_does_on_twice_the_batch(tmp_path):
    (tmp_path / "pairs.tsv").write_text(
        "".join(f"{p.source.text}\t{p.target.text}\n" for p in PAIRS)
    )
    options = TINY | {"dropout": 0.0, "epochs": 1, "device": "cpu"}
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name, value in (options | {"batch_tokens": 150}).items()
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        "-m",
        "transformer_kernels",
        "--",
        "train",
        f"--data={tmp_path}/pairs.tsv",
        f"--output={tmp_path}/two",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launcher, *command, *flags], capture_output=True, text=True, timeout=300, env=environment
    )
    assert done.returncode == 0, done.stderr[-3000:]
    one, two = (
        train(tmp_path / "one", dropout=0.0, epochs=1),
        translator.Translator.load(tmp_path / "two", "cpu"),
    )
    ids = torch.randint(3, 200, (4, 9))
    torch.testing.assert_close(one.model(ids, ids), two.model(ids, ids), atol=1e-3, rtol=1e-3)


def test_ctrl_c_early_in_an_overwriting_run_keeps_both_models(tmp_path, monkeypatch):
    train(tmp_path, epochs=0.1)
    before = digests(tmp_path)
    before_step(monkeypatch, 1, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, overwrite=True, seed=1)
    assert digests(tmp_path) == before != digests(tmp_path / "interrupted")


def test_a_second_run_on_a_folder_is_refused_at_its_start(tmp_path, monkeypatch):
    refused = []

    def second_run():
        for options in ({}, {"overwrite": True}, {"resume": True}):
            with pytest.raises(InputError, match="another run is training"):
                train(tmp_path, **options)
            refused.append(options)

    before_step(monkeypatch, 1, second_run)
    train(tmp_path, epochs=0.5)
    assert len(refused) == 3
    assert len(list(tmp_path.iterdir())) == 4


def test_a_folder_that_cannot_take_the_model_is_refused_at_the_start(tmp_path, monkeypatch):
    def read_only(**options):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.delattr(trainer.Trainer, "step")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="cannot be written"):
        patch.setattr(tempfile, "TemporaryFile", read_only)
        train(tmp_path)
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: full)
    with pytest.raises(InputError, match="no room"):
        train(tmp_path)


def test_resuming_a_finished_run_changes_nothing(tmp_path, caplog):
    train(tmp_path, epochs=0.1)
    before = digests(tmp_path)
    train(tmp_path, resume=True, epochs=0.1)
    assert digests(tmp_path) == before
    assert "budget is spent" in caplog.text


@pytest.mark.parametrize("task", ["translate", "summarize"])
def test_outputs_may_be_as_long_as_the_targets_were(tmp_path, task):
    pairs = [text.Pair(*text.as_lines(["ka le", "ka le mi no " * 25]))] * 10
    train(tmp_path, pairs, epochs=0.1)
    stored = translator.Translator.load(tmp_path)
    stored.model.output.weight.data[vocabulary.EOS_ID] = 0
    stored.model.decoder.norm.weight.data.zero_()
    (ka,) = stored.vocabulary.tokenizer.encode("ka").ids
    stored.model.decoder.norm.bias.data.copy_(stored.model.output.weight[ka])  # "ka" without end
    (found,) = getattr(stored, task)(["ka le"], num_beams=1)
    assert 100 <= len(found.split()) <= 202


def test_a_run_saved_without_target_lengths_resumes(tmp_path):
    train(tmp_path, epochs=0.5)
    index = json.loads((tmp_path / "checkpoint.json").read_text())
    del index["target_lengths"], index["training"]["interrupted"]
    (tmp_path / "checkpoint.json").write_text(json.dumps(index))
    assert translator.Translator.load(tmp_path).target_lengths.longest == 0
    assert train(tmp_path, resume=True, epochs=1).target_lengths.longest == 9
