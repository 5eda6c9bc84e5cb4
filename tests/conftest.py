import os

import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import pytest

from .support import backends

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    deadline=None,
    max_examples=int(os.environ.get("TK_EXAMPLES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help="comma-separated, instead of all that run here: " + ", ".join(backends.KNOWN),
    )


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--backends")
        names = chosen.split(",") if chosen else backends.available()
        if metafunc.module.__name__.endswith("decode_attention") and not chosen:
            names += backends.decode_only()
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def backend(request, monkeypatch):
    """Pins one back end, makes its device the default, and fills fresh buffers with NaN."""
    with backends.pinned(request.param, monkeypatch):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["f32", "bf16", "f16"])
def dtype(request):
    return request.param


@pytest.fixture
def device():
    """Runs a test on the GPU if there is one, by the default route."""
    with backends.default_device("cuda" if torch.cuda.is_available() else "cpu"):
        yield
