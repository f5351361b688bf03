from contextlib import closing

import pytest

from ratoon.core.event_loop import EventLoop


@pytest.fixture
def loop():
    with closing(EventLoop()) as loop:
        yield loop
