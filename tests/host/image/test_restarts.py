"""The host cache and the history store in the real server, on the hollow GPU."""

import os

import pytest

from tests.host.image.scripts import CONFINED, last_json

# The host cache's whole chunks of a prompt of 1,000 tokens.
CACHED = 768


@pytest.mark.skipif(
    not os.environ.get("KILN_TEST_RESTARTS"), reason="it takes minutes; KILN_TEST_RESTARTS=1 runs it"
)
def test_a_restart_finds_its_histories_unless_the_model_or_a_flag_has_changed(run_in_image):
    command = ["kiln-hollow-gpu", "/tmp/hollow", "1", "python3", "/checks/restart_with_histories.py", "MODEL"]
    options = [*CONFINED, "--shm-size=2g"]
    assert last_json(run_in_image("default", arguments=command, options=options, cache_size="4g")) == {
        "said": ["host cache", "history store"],
        "at first": 0,
        "after eviction": CACHED,
        "exit status": 0,
        "with a salt": 0,
        "after a restart": CACHED,
        "the last before the stop": CACHED,
        "with another flag": 0,
        "with another model": 0,
        "left in /dev/shm": [],
    }
