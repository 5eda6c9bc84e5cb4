"""The table and the plots of saved results.

    python -m benchmarks.harness.report results/NAME.json [PAGE.md]

prints the table and draws NAME.png and NAME-models.png. Given a page, it replaces the table between
its markers.
"""

import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from transformer_kernels.bench.machine import hardware
from transformer_kernels.bench.report import load, markdown_table, speedups
from transformer_kernels.bench.timing import EAGER, HUGGING_FACE, Record

from .comparison import UNQUANTISED

_DECODER, _ENCODER_DECODER = (
    f"fine-tuning {kind}, forward + backward" for kind in ("a decoder", "an encoder-decoder")
)
# The rows of NAME-models.png: a heading, and a pattern for one of its cases.
MODEL_ROWS = {
    "MiniLM embeddings\nbatch 32, float32": (
        "encoder inference, all-MiniLM-L6-v2",
        "batch 32, float32",
    ),
    "MiniLM embeddings\nbatch 1, float32": (
        "encoder inference, all-MiniLM-L6-v2",
        "batch 1, float32",
    ),
    "BERT-base fine-tuning\nfloat32": ("fine-tuning on padded text", "BERT-base.*float32"),
    "T5-small fine-tuning\nfloat32": (_ENCODER_DECODER, "T5-small.*float32"),
    "SmolLM2-135M fine-tuning\nLoRA, bfloat16": (_DECODER, "SmolLM2.*LoRA"),
    "T5-small generation\nbatch 8, float32": ("generate, T5-small", "batch 8.*tokens, float32"),
    "SmolLM2-135M generation\nbatch 1, float32": (
        "generate, SmolLM2-135M",
        "batch 1,.*tokens, float32",
    ),
    "SmolLM2-135M generation\nbatch 1, int8": ("generate, SmolLM2-135M", "batch 1,.*int8"),
}


def model_bars(records: Sequence[Record]) -> dict[str, dict[str, tuple[float, str]]]:
    """For each of `MODEL_ROWS` that was measured. Of several such cases, the last counts."""
    rows = {}
    for label, (heading, pattern) in MODEL_ROWS.items():
        for record in records:
            if record["group"] == heading and re.search(pattern, record["case"]):
                ratios = speedups(record)
                ratios.pop(UNQUANTISED, None)
                stock = ratios.pop(HUGGING_FACE if HUGGING_FACE in ratios else EAGER)
                remark = "over its bfloat16" if "int8" in label else ""
                rows[label] = {"over eager Hugging Face": (stock, remark)}
                if peer := min(ratios, key=ratios.get, default=None):
                    rows[label]["over the fastest other peer"] = (ratios[peer], f"over {peer}")
    return rows


def plot(path: Path) -> None:
    if not importlib.util.find_spec("matplotlib"):
        print("No plot was drawn, since matplotlib is not installed.")
        return
    from transformer_kernels.bench import plots

    results = load(path)
    device = hardware(results["machine"])
    plots.dots(results["records"], device, path.with_suffix(".png"))
    if rows := model_bars(results["records"]):
        plots.bars(rows, f"Speed-up on {device}", path.with_name(f"{path.stem}-models.png"))


def main(results: str, page: str | None = None) -> None:
    text = markdown_table(load(Path(results))["records"])
    plot(Path(results))
    if page is None:
        print(text)
        return
    markers = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.S)
    Path(page).write_text(markers.sub(lambda _: text + "\n", Path(page).read_text()))


if __name__ == "__main__":
    main(*sys.argv[1:])
