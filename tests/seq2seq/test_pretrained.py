"""The commands on Hugging Face encoder-decoders, beside transformers' own results."""

import json
import logging
import shutil

import pytest
import torch
from torch.testing import assert_close

transformers = pytest.importorskip("transformers")

from tests.modules.encoders import fused_runs  # noqa: E402
from tests.seq2seq import tiny_pretrained  # noqa: E402
from transformer_kernels.seq2seq import analysis  # noqa: E402
from transformer_kernels.seq2seq.translator import Translator  # noqa: E402

TEXTS = [pair.source.text for pair in tiny_pretrained.PAIRS[:4]]
FAMILIES = ("t5", "bart", "pegasus")

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length constraints")


def stock_outputs(folder, texts, **options):
    model, tokenizer = tiny_pretrained.load_stock(folder)
    ids = [model.generate(**tokenizer(x, return_tensors="pt"), **options)[0] for x in texts]
    return [" ".join(tokenizer.decode(x, skip_special_tokens=True).split()) for x in ids]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("beams", [1, 4])
def test_translations_are_those_of_transformers(pretrained, family, beams, run, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(["", *TEXTS]))
    options = ("--prefix", "copy:", "--beams", beams, "--max-new-tokens", 9)
    out = run("translate", pretrained(family), "--input", tmp_path / "in.txt", *options)
    texts = [f"copy: {x}" for x in TEXTS]
    expected = stock_outputs(pretrained(family), texts, num_beams=beams, max_new_tokens=9)
    assert any(expected) and out.splitlines() == ["", *expected]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_the_layers_are_fused(pretrained, family):
    translator = Translator.load(pretrained(family))
    with fused_runs() as runs:
        translator.translate(TEXTS, max_new_tokens=3)
    tokens = sum(map(len, translator.vocabulary.tokenizer(TEXTS)["input_ids"]))
    assert runs[0] == (tokens, 4)  # the encoder's blocks, without the padding


def test_the_model_gives_the_defaults(pretrained):
    bart, t5 = pretrained("bart"), pretrained("t5")
    found = Translator.load(bart).summarize(TEXTS, max_new_tokens=12)
    assert found == stock_outputs(bart, TEXTS, max_new_tokens=12)
    found = Translator.load(t5).summarize(TEXTS, max_new_tokens=6)
    assert found == stock_outputs(t5, [f"short: {x}" for x in TEXTS], num_beams=5, max_new_tokens=6)


@pytest.mark.parametrize("beams", [1, 3])
def test_each_output_has_its_own_limit_and_a_cut_is_reported(pretrained, beams, caplog):
    translator, texts = Translator.load(pretrained("pegasus")), ["ka", TEXTS[0]]
    options = {"num_beams": beams, "min_new_tokens": 60}
    alone = [translator.translate([x], **options)[0] for x in texts]
    with caplog.at_level(logging.WARNING):
        assert translator.translate(texts, **options) == alone
    assert "line 1: the output was cut at the limit of 20 tokens" in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_losses_are_those_of_transformers(pretrained, family):
    translator = Translator.load(pretrained(family), prefix="copy:")
    model, tokenizer = tiny_pretrained.load_stock(pretrained(family))
    targets = TEXTS[::-1]
    found = translator.score(TEXTS, targets)
    for source, target, scored in zip(TEXTS, targets, found, strict=True):
        loss = model(**tokenizer(f"copy: {source}", text_target=target, return_tensors="pt")).loss
        assert scored.score == pytest.approx(-loss.item(), rel=1e-4)
    ours, ids = translator.model, tokenizer([f"copy: {x}" for x in TEXTS], text_target=targets)
    batch = ids["input_ids"], [[ours.bos_id, *labels] for labels in ids["labels"]]
    for smoothing in (0.0, 1e-9):  # the model's own loss, and ours of its logits
        total = ours.loss(*map(translator.padded, batch), smoothing, "sum").item()
        assert total == pytest.approx(-sum(x.log_probability for x in found), rel=1e-4)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_prefixes_n_best_and_sampling(pretrained, family):
    translator, starts = Translator.load(pretrained(family)), ["le le le", "", "mi", ""]
    free = translator.translate(TEXTS, max_new_tokens=6)
    for options in ({}, {"num_beams": 1}, {"do_sample": True}):
        found = translator.translate(TEXTS, prefixes=starts, max_new_tokens=6, **options)
        assert all(map(str.startswith, found, starts))
    assert translator.translate(TEXTS, prefixes=starts, max_new_tokens=6)[1::2] == free[1::2]
    for outputs in translator.n_best(TEXTS, 3, max_new_tokens=6, no_repeat_ngram_size=1):
        assert len({output.text for output in outputs}) == len(outputs) > 1


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_is_that_of_transformers(pretrained, family, run, tmp_path):
    maps = analysis.attention_maps(Translator.load(pretrained(family)), "ka 4 le", "ka le")
    model, tokenizer = tiny_pretrained.load_stock(pretrained(family))
    inputs = tokenizer("ka 4 le", text_target="ka le", return_tensors="pt")
    out = model(**inputs, output_attentions=True)
    for kind, found in maps.items():
        assert_close(found.weights, torch.cat(out[f"{kind}_attentions"]), atol=1e-5, rtol=0)
        assert found.weights.shape[2:] == (len(found.query_tokens), len(found.key_tokens))
    assert maps["cross"].key_tokens[-4:] == ["ka", "4", "le", "</s>"]
    options = ("--text", "ka", "--target", "le", "--layer", 1, "--head", 1)
    run("attention", pretrained(family), *options, "--output", tmp_path / "map.svg")
    assert (tmp_path / "map.svg").stat().st_size


def test_evaluate_profile_and_int8(pretrained, run, tmp_path):
    (expected,) = Translator.load(pretrained("bart"), int8=True).translate(TEXTS[:1])
    (tmp_path / "test.tsv").write_text(f"{TEXTS[0]}\t{expected}\n")
    out = run("evaluate", pretrained("bart"), "--data", tmp_path / "test.tsv", "--int8")
    assert out.count("100.00") == 6
    assert len(run("profile", pretrained("t5"), "--new-tokens", 2).splitlines()) == 3


def test_text_is_never_a_special_token(pretrained, caplog):
    vocabulary = Translator.load(pretrained("t5")).vocabulary
    (ids,) = vocabulary.encode(tiny_pretrained.text.as_lines(["ka </s> <pad> le"]), 64, False)
    assert [id for id in ids if id < 3] == [2]
    assert "no token for some characters in 1 texts, the first at line 1" in caplog.text


def test_mistakes_get_one_line(pretrained, run, tmp_path, monkeypatch):
    def changed(name, change):
        shutil.copytree(pretrained("t5"), tmp_path / name)
        change(tmp_path / name)
        return tmp_path / name

    def deepen(folder):
        config = json.loads((folder / "config.json").read_text()) | {"num_layers": 3}
        (folder / "config.json").write_text(json.dumps(config))

    def remove_tokenizer(folder):
        for path in folder.glob("tokenizer*"):
            path.unlink()

    def cut_weights(folder):
        (folder / "model.safetensors").write_bytes(b"\0" * 99)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    (tmp_path / "long.txt").write_text("ka\n" + "ka " * 64)
    t5, long = pretrained("t5"), ("--input", tmp_path / "long.txt")
    mistakes = {
        "is a bert model, not an encoder-decoder": (tmp_path / "bert",),
        "holds no model": (tmp_path / "absent",),
        "absent-model: is no folder, and as a model's name it cannot": ("absent-model",),
        "weights, such as encoder.block.2": (changed("deep", deepen),),
        "has no tokenizer for its model": (changed("mute", remove_tokenizer),),
        "cut: cannot be loaded": (changed("cut", cut_weights),),
        "line 2: longer than the model's limit of 64": (t5, *long),
        "num_beams must be from 1": (t5, *long, "--truncate", "--beams", 0),
        "length_penalty must be": (t5, *long, "--truncate", "--length-penalty", "nan"),
        "max_new_tokens must be": (t5, *long, "--truncate", "--max-new-tokens", 65),
    }
    for message, args in mistakes.items():
        assert message in run("summarize", *args, status=1).splitlines()[-1]
