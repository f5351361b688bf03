from contextlib import closing

import pytest

from ratoon.core.task import EventLoop


@pytest.fixture
def loop():
    with closing(EventLoop()) as loop:
        yield loop
