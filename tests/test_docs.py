"""The Python blocks of each page run, in order, and so do the examples that need no download."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    if "seq2seq.training" in page.read_text():
        pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(compile(block, page.name, "exec"), names)
    assert "tk" in names or "train" in names


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#\s]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("quickstart", "the outputs agree"),
        ("language_model", "seven plus one is eight. eight plus"),
    ],
)
def test_example(example, expected, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
    assert expected in capsys.readouterr().out
