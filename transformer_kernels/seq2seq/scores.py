"""BLEU, chrF and ROUGE, by the libraries that papers use."""

from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean

import regex
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from sacrebleu.metrics import BLEU, CHRF

from ..errors import ArgumentError
from .text import Pair, clean

_ROUGES = {"ROUGE-1": "rouge1", "ROUGE-2": "rouge2", "ROUGE-L": "rougeL"}
# Scripts that put no spaces between words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+|[{_UNSPACED}]", regex.VERSION1)


class _WordsOfAnyScript:
    """ROUGE's own tokenizer drops all but ASCII, so it gets only those words, to stem them."""

    def __init__(self) -> None:
        self.english = DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(text.lower())
        return [self.english.tokenize(word)[0] if word.isascii() else word for word in words]


def _bleu_tokenizer(references: str) -> str:
    """sacreBLEU's default needs spaces between words."""
    words = len(_WORD.findall(references))
    unspaced = len(regex.findall(f"[{_UNSPACED}]", references))
    if 2 * unspaced <= words:
        return "13a"
    return "zh" if len(regex.findall(r"\p{Han}", references)) > 0.9 * unspaced else "char"


def score(hypotheses: Sequence[str], pairs: Sequence[Pair]) -> dict[str, float]:
    """Each from 0 to 100. ROUGE is the F-measure with stemming, against the best reference."""
    if not pairs or len(hypotheses) != len(pairs):
        raise ArgumentError(f"cannot score {len(hypotheses)} hypotheses on {len(pairs)} pairs")
    hypotheses, references = [clean(text) for text in hypotheses], []
    for pair in pairs:
        # BLEU would take a blank reference's length as one to aim for.
        references.append(list(filter(None, map(clean, pair.references or [pair.target.text]))))
        if not references[-1]:
            raise ArgumentError(f"{pair.target.origin}: has no reference to score against")
    streams = list(zip_longest(*references))
    exact = [found in targets for found, targets in zip(hypotheses, references, strict=True)]
    scorer = RougeScorer(list(_ROUGES.values()), tokenizer=_WordsOfAnyScript())
    rouges = list(map(scorer.score_multi, references, hypotheses))
    # The libraries give a perfect text 0 if it is shorter than their n-grams.
    tokenizer = _bleu_tokenizer(" ".join(streams[0]))
    bleu = BLEU(force=True, tokenize=tokenizer, effective_order=True)
    return {
        "BLEU": bleu.corpus_score(hypotheses, streams).score,
        "chrF": CHRF().corpus_score(hypotheses, streams).score,
        **{
            name: 100 * fmean(map(max, exact, (rouge[key].fmeasure for rouge in rouges)))
            for name, key in _ROUGES.items()
        },
        "exact": 100 * fmean(exact),
    }
