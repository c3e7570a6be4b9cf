"""These run inside the image, on one server. ../test_api.py starts them."""

import pytest
from served import Server


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("served"))
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture
def server(started):
    """An ordinary request must be answered after each test."""
    yield started
    if not started.answers(30):
        log = started.log()[-4000:]
        started.start()
        pytest.fail(f"the server no longer answers:\n{log}")
