import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty disk cache."""
    monkeypatch.setenv("BYTEWARP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
