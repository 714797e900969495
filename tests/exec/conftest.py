from tests.gateway.conftest import provider

__all__ = ["provider"]
