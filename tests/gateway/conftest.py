from contextlib import ExitStack, closing

import pytest

from tests.support.model_provider import Provider


@pytest.fixture
def provider():
    with closing(Provider()) as made:
        yield made


@pytest.fixture
def start(tmp_path, provider):
    """Start a gateway in front of the provider."""
    from tests.support.gateway import Running

    with ExitStack() as stack:
        yield lambda *rule, upstream=f"{provider.url}/v1", **more: stack.enter_context(
            closing(Running(tmp_path, upstream, *rule, **more))
        )
