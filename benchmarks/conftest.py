import os
from pathlib import Path

import pytest
import torch

from transformer_kernels.bench import report
from transformer_kernels.bench.machine import describe_machine

from .harness.comparison import Comparison
from .harness.options import add_options
from .harness.report import plot

RECORDS = pytest.StashKey[list]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("benchmarks").addoption)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "full: runs only with --full")
    config.addinivalue_line("markers", "heading(text): what the case stands under in the table")
    config.stash[RECORDS] = []
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if threads := config.getoption("--threads"):
        torch.set_num_threads(threads)


def _heading(item: pytest.Item) -> str:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.get_closest_marker("heading").args[0].format(**parameters)


def _matching(wanted: str, headings: list[str]) -> list[str]:
    containing = [heading for heading in headings if wanted.lower() in heading.lower()]
    return [heading for heading in containing if len(heading) == len(wanted)] or containing


@pytest.hookimpl(tryfirst=True)  # before -k is applied
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A heading that is asked for, and has no quick case, runs its others."""
    headings = list(dict.fromkeys(map(_heading, items)))
    if config.getoption("--list"):
        config.get_terminal_writer().line("\n".join(headings))
        pytest.exit("these are the headings for --only", returncode=0)
    wanted = config.getoption("--only") or []
    if " " in config.option.keyword and _matching(config.option.keyword, headings):
        wanted, config.option.keyword = [*wanted, config.option.keyword], ""
    for text in wanted:
        if not _matching(text, headings):
            raise pytest.UsageError(f"no heading contains {text!r}; --list prints them")
    quick = [item for item in items if not item.get_closest_marker("full")]
    chosen = list(items) if config.getoption("--full") else quick
    if wanted:
        asked = {heading for text in wanted for heading in _matching(text, headings)}
        have_cases = set(map(_heading, chosen))
        chosen = [
            item
            for item in items
            if _heading(item) in asked and (item in chosen or _heading(item) not in have_cases)
        ]
    for item in chosen:
        item.extra_keyword_matches.add(_heading(item))
    items[:] = chosen


def _results_path(config: pytest.Config) -> Path:
    return config.getoption("--results") / f"{config.getoption('--name')}.json"


@pytest.fixture
def compare(benchmark, request):  # type: ignore[no-untyped-def]
    """Results are written after each case, so that a run that is cut short keeps them."""
    config, records = request.config, request.config.stash[RECORDS]
    torch.manual_seed(0)
    torch.compiler.reset()
    default = "cuda" if torch.cuda.is_available() else "cpu"
    device, full = torch.device(config.getoption("--device") or default), config.getoption("--full")
    comparison = Comparison(
        device,
        seconds=2.0 if full else 0.8,
        group=_heading(request.node),
        compiles=not config.getoption("--no-compile"),
        other_libraries=True,
        with_numpy=device.type == "cpu",
        benchmark=benchmark,
        full=full,
    )
    # Past its limit of recompilations, a compiled contender would run eagerly under that name.
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=device.type == "cpu"):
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
        terminalreporter.write_line("\n" + report.markdown_table(records))
        plot(path)
        terminalreporter.write_line(f"\nSaved {path}")
