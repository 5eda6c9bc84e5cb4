import pytest

from transformer_kernels.integrations import sdpa


@pytest.fixture
def attention_at_any_size(monkeypatch):
    """Otherwise a tiny model's attention would be left to torch, and be compared with itself."""
    monkeypatch.setattr(sdpa, "_is_too_small", lambda module, input: False)
