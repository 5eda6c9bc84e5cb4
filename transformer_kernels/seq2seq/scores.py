"""BLEU, chrF and ROUGE, by the libraries that papers use."""

from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean

from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import BLEU, CHRF

from .text import Pair, clean

_ROUGES = {"ROUGE-1": "rouge1", "ROUGE-2": "rouge2", "ROUGE-L": "rougeL"}


def score(hypotheses: Sequence[str], pairs: Sequence[Pair]) -> dict[str, float]:
    """Each from 0 to 100. ROUGE is the F-measure with stemming, against the best reference."""
    references = [
        [clean(text) for text in pair.references or (pair.target.text,)] for pair in pairs
    ]
    items = list(zip(map(clean, hypotheses), references, strict=True))
    streams = list(zip_longest(*references))
    scorer = RougeScorer(list(_ROUGES.values()), use_stemmer=True)
    rouges = [scorer.score_multi(targets, found) for found, targets in items]
    return {
        "BLEU": BLEU(force=True).corpus_score(hypotheses, streams).score,
        "chrF": CHRF().corpus_score(hypotheses, streams).score,
        **{name: 100 * fmean(r[key].fmeasure for r in rouges) for name, key in _ROUGES.items()},
        "exact": 100 * fmean(found in targets for found, targets in items),
    }
