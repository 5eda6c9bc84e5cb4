"""`--shard`, for the tests and the benchmarks alike."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N runs every N-th case, from the I-th")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--shard").split("/"))
    items[:] = items[index::count]
