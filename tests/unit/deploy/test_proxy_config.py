"""What Caddy is told, where a fault shows too rarely for a test of the real one."""

import json

import pytest

from kiln.deploy.proxy.config import Config
from kiln.formats import flags


@pytest.mark.parametrize("server", [None, "kiln-prod-server:8000"])
def test_no_connection_is_pooled(server):
    """With a pool, about one in 5,000 requests that came in bursts was lost to a crossed connection."""
    objects = []
    text = Config(":8000", flags.parse([]), 60, server).files(python=None)["config.json"]
    json.loads(text, object_hook=lambda each: objects.append(each) or each)
    transports = [each["transport"] for each in objects if each.get("handler") == "reverse_proxy"]
    assert len(transports) >= 5
    assert all(each["keep_alive"] == {"max_idle_conns_per_host": -1} for each in transports)
