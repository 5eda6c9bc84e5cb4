"""ROUGE of a trained summariser, beside each document's first sentence and T5-small.

python -m benchmarks.summaries MODEL_DIR DATA.jsonl SOURCE_FIELD TARGET_FIELD
"""

import re
import sys

from transformer_kernels.seq2seq.scores import score
from transformer_kernels.seq2seq.text import read_pairs
from transformer_kernels.seq2seq.translator import Translator


def main(folder: str, data: str, source_field: str, target_field: str) -> None:
    pairs = read_pairs(data, (source_field, target_field))
    documents = [pair.source for pair in pairs]
    summaries = {
        "first sentence": [
            re.split(r"(?<=[.!?])\s", line.text, maxsplit=1)[0] for line in documents
        ],
        folder: Translator.load(folder).summarize(documents, truncate=True),
        "T5-small, greedy": Translator.load("google-t5/t5-small").summarize(
            documents, truncate=True, num_beams=1, max_new_tokens=64
        ),
    }
    for name, found in summaries.items():
        rouges = [f"{k} {v:.1f}" for k, v in score(found, pairs).items() if k.startswith("ROUGE")]
        print(f"{name}: {', '.join(rouges)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
