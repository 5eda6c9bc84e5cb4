import unicodedata

import pytest

sacrebleu = pytest.importorskip("sacrebleu")
rouge_scorer = pytest.importorskip("rouge_score.rouge_scorer")

from transformer_kernels.seq2seq.scores import score  # noqa: E402
from transformer_kernels.seq2seq.text import Line, Pair  # noqa: E402


def pair(*references):
    return Pair(Line("", ""), Line(references[0], "a line"), references)


@pytest.mark.parametrize(
    "text",
    [
        "一只狗在海滩上奔跑。",
        "犬が浜辺を走っている。",
        "สุนัขวิ่งบนชายหาด",
        "Собака бежит",
        "Oui",
        "🐈",
        "Un été déjà passé",
    ],
)
def test_a_perfect_translation_scores_100(text):
    for found in (text, unicodedata.normalize("NFD", text)):
        assert list(score([found], [pair(text)]).values()) == pytest.approx([100] * 6)


@pytest.mark.parametrize(
    ("found", "reference", "tokenizer", "rouge"),
    [
        ("一只猫在海滩上奔跑", "一只狗在海滩上奔跑", "zh", 8 / 9),
        ("猫が浜辺を走っている", "犬が浜辺を走っている", "char", 9 / 10),
        ("Кошка быстро бежит по пляжу", "Собака быстро бежит по пляжу", "13a", 4 / 5),
        ("बिल्ली समुद्र तट पर है", "कुत्ता समुद्र तट पर है", "13a", 4 / 5),
    ],
)
def test_one_wrong_word_in_other_scripts(found, reference, tokenizer, rouge):
    scores = score([found], [pair(reference)])
    expected = sacrebleu.corpus_bleu([found], [[reference]], tokenize=tokenizer).score
    assert scores["BLEU"] == pytest.approx(expected)
    assert 50 < expected < 100
    assert scores["ROUGE-1"] == pytest.approx(100 * rouge)


def test_english_gets_the_libraries_defaults():
    found, reference = "The 2 dogs' running, on a sea-side.", "Two dogs run on a sea side (2_b)."
    scores = score([found], [pair(reference)])
    assert scores["BLEU"] == pytest.approx(sacrebleu.corpus_bleu([found], [[reference]]).score)
    rouges = rouge_scorer.RougeScorer(["rouge2"], use_stemmer=True).score(reference, found)
    assert scores["ROUGE-2"] == pytest.approx(100 * rouges["rouge2"].fmeasure)


def test_blank_and_missing_references_count_for_nothing():
    found, long = ["a b c d", "e f g h"], "a b c d w x y z z z"
    plain = score(found, [pair(long), pair("e f g h")])
    assert score(found, [pair(long, ""), pair("e f g h", "e f g h", "e f g h")]) == plain
    with pytest.raises(ValueError, match="a line: has no reference"):
        score(["a"], [pair(" ")])
