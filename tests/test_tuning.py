"""The measured tables, and the command that makes them."""

import json
import logging
import time

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels import diagnostics
from transformer_kernels.backends import tables
from transformer_kernels.cli import main
from transformer_kernels.tuning import crossovers

from .support import backends

KIND = "softmax/32-bit/inference"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder, no shipped tables, and a process that has read none yet."""
    before = tables.table_for(-1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    start_again()
    yield tmp_path / "cache"
    tables.install(-1, before)


def start_again():
    tables.install(-1, tables.Table())
    del tables._tables[-1]


def runs_our_softmax(elements):
    with backends.operators_run() as names:
        tk.softmax(torch.randn(elements // 16, 16))
    return any(name.startswith("transformer_kernels") for name in names)


def test_a_saved_table_decides_the_route_and_info_names_it(cache):
    assert not runs_our_softmax(64)
    tables.save(tables.Table(wins={KIND: [32, 128]}), -1, tables.user_path(-1))
    start_again()
    assert [runs_our_softmax(n) for n in (16, 64, 128)] == [False, True, False]
    assert str(cache) in diagnostics.info()["cpu tuning"]


DAMAGE = {
    "cut short": lambda table: json.dumps(table)[:40],
    "not text": lambda table: "\0\udcff",
    "a list": lambda table: "[]",
    "a later format": lambda table: json.dumps(table | {"format": 2}),
    "another device": lambda table: json.dumps(table | {"device": "NVIDIA A100"}),
    "other versions": lambda table: json.dumps(table | {"versions": {"torch": "1.0"}}),
    "sizes as text": lambda table: json.dumps(table | {"wins": {KIND: ["0", None]}}),
    "impossible tiles": lambda table: json.dumps(table | {"tiles": {"x": [48, 64, 4, 2, None]}}),
    "no forward tiles": lambda table: json.dumps(table | {"tiles": {"forward/16-bit": None}}),
    "a tile that loses keys": lambda table: json.dumps(
        table | {"tiles": {"short/16-bit/head 64/plain/128 keys": [64, 64, 4, 2, None]}}
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_table_gives_way_to_the_shipped_one(cache, caplog, damage):
    path = tables.user_path(-1)
    tables.save(tables.Table(wins={KIND: None}), -1, path)
    tables.save(tables.Table(wins={KIND: [0, None]}), -1, tables.shipped_path(-1))
    path.write_text(DAMAGE[damage](json.loads(path.read_text())), errors="surrogateescape")
    start_again()
    with caplog.at_level(logging.WARNING, "transformer_kernels"):
        assert runs_our_softmax(16)
    assert f"ignored {path}" in caplog.text
    assert f"ignored {path}" in diagnostics.info()["cpu tuning"]


@pytest.mark.parametrize("path", sorted(tables.SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_the_shipped_tables_can_be_read(path, monkeypatch):
    monkeypatch.setattr(tables, "device_name", lambda _: json.loads(path.read_text())["device"])
    assert tables.shipped_path(0) == path
    assert tables._read(path, 0, is_users=False).wins


def test_tune_on_the_cpu(cache, monkeypatch, capsys):
    cases = [case for case in crossovers._cases(torch.device("cpu")) if case.kind == KIND]
    monkeypatch.setattr(crossovers, "_cases", lambda device: cases)
    tables.save(tables.Table(wins={"kept": [5, None]}), -1, tables.user_path(-1))
    assert main(["tune", "--device", "cpu"]) == 0
    start_again()
    assert set(tables.table_for(-1).wins) == {"kept", KIND}
    assert KIND in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "tpu"], "--device"),
        (["--minutes", "nan"], "minutes"),
        (["--minutes", "0"], "minutes"),
        (["--device", "cpu", "--output", f"{__file__}/table.json"], __file__),
    ],
)
def test_wrong_options_are_refused_before_any_measuring(cache, capsys, options, message):
    assert main(["tune", *options]) == 1
    assert message in capsys.readouterr().err
    assert not cache.exists()


def test_the_search_rejects_tiles_that_give_wrong_results(backend, cache, monkeypatch):
    if backend != "triton":
        pytest.skip("only Triton has tiles")
    from transformer_kernels.tuning import attention_tiles

    # The short backward kernel is wrong unless one tile holds all 48 keys.
    monkeypatch.setattr(attention_tiles, "_shapes", lambda *args: [(64, 32, 4), (64, 64, 4)])
    monkeypatch.setattr(attention_tiles, "_REGISTER_CAPS", {4: ()})
    monkeypatch.setattr(attention_tiles, "_HEADS", 1)
    device, search = (
        torch.ones(1).get_device(),
        attention_tiles.Search(("short",), 2, 64, "plain", 64),
    )
    before = tables.table_for(device)
    found, trials = attention_tiles.run_search(search, device, time.time() + 600, tokens=48)
    tables.install(device, before)
    failures = {trial.tiles.keys: trial.failure for trial in trials if trial.tiles}
    assert failures == {32: "ArithmeticError: wrong result", 64: ""}
    (tiles,) = found.values()
    assert tiles is None or tiles[1] == 64
