"""The suite's own options, for pytest's parser and for `--help`."""

from collections.abc import Callable
from pathlib import Path

RESULTS = Path(__file__).parents[1] / "results"


def add_options(add: Callable[..., object]) -> None:
    add(
        "--only",
        action="append",
        metavar="HEADING",
        help="the cases under this heading of the table, or else under each that contains it; "
        "may be repeated",
    )
    add("--list", action="store_true", help="print the headings, and run nothing")
    add("--full", action="store_true", help="every size, and every peer that is installed")
    add("--device", choices=("cpu", "cuda"), help="default: the GPU, if there is one")
    add("--threads", type=int, help="default: torch's own")
    add("--text", type=Path, metavar="FILE", help="sentences, one a line; default: made-up ones")
    add("--seed", type=int, default=0, help="draws the shapes of the drawn cases")
    add("--no-compile", action="store_true", help="leave out torch.compile")
    add("--name", default="latest", help="results go to NAME.json and NAME.png; default: latest")
    add("--update", action="store_true", help="keep NAME's cases that are not run now")
    add(
        "--results",
        type=Path,
        default=RESULTS,
        metavar="FOLDER",
        help="default: benchmarks/results",
    )
