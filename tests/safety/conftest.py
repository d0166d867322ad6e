import pytest


@pytest.fixture
def sanitized(monkeypatch):
    monkeypatch.setenv("BYTEWARP_SANITIZE", "1")
