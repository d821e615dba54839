import pytest

from tests.once.provider import Provider


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("stripe.api_base", "http://127.0.0.1:1")
    with Provider() as running:
        yield running
