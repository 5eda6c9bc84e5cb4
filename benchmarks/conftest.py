import os
from pathlib import Path

import pytest
import torch

from .harness import report
from .harness.comparison import Comparison
from .harness.machine import describe_machine

RESULTS = Path(__file__).parent / "results"
RECORDS = pytest.StashKey[list]()


def pytest_addoption(parser: pytest.Parser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--full", action="store_true", help="every size, and torch.compile throughout")
    parser.addoption("--device", default=default, choices=("cpu", "cuda"))
    parser.addoption("--seed", type=int, default=0, help="draws the shapes of bench_drawn.py")
    parser.addoption("--text", type=Path, help="sentences, one a line; default: made-up ones")
    parser.addoption("--threads", type=int, help="default: torch's own")
    parser.addoption("--no-compile", action="store_true", help="leave out torch.compile")
    parser.addoption("--name", default="latest", help="results go to results/NAME.json and .png")
    parser.addoption("--update", action="store_true", help="keep NAME's cases that are not run now")
    parser.addoption("--results", type=Path, default=RESULTS, help="folder for the results")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "full: runs only with --full")
    config.stash[RECORDS] = []
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if threads := config.getoption("--threads"):
        torch.set_num_threads(threads)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def _results_path(config: pytest.Config) -> Path:
    return config.getoption("--results") / f"{config.getoption('--name')}.json"


@pytest.fixture
def compare(benchmark, request):  # type: ignore[no-untyped-def]
    """Results are written after each case, so that a run that is cut short keeps them."""
    config, records = request.config, request.config.stash[RECORDS]
    torch.manual_seed(0)
    torch.compiler.reset()
    device = torch.device(config.getoption("--device"))
    comparison = Comparison(
        benchmark, device, config.getoption("--full"), not config.getoption("--no-compile")
    )
    yield comparison
    if comparison.record:
        records.append(comparison.record)
        keeps = config.getoption("--update") or len(records) > 1
        report.save(_results_path(config), describe_machine(device), comparison.record, keeps)


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(terminalreporter, config) -> None:  # type: ignore[no-untyped-def]
    config._benchmarksession.benchmarks.clear()  # its own table would time whole rounds
    if records := config.stash[RECORDS]:
        path = _results_path(config)
        terminalreporter.write_line("\n" + report.table(records))
        report.plot(path)
        terminalreporter.write_line(f"\nSaved {path}")
