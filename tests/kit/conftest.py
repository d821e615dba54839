from tests.once.conftest import provider

__all__ = ["provider"]
