"""Run the real image the way a strict cluster does."""

import json
from pathlib import Path

SCRIPTS = Path(__file__).with_name("in_image")
SITE_PACKAGES = "/usr/lib/python3.12/site-packages"
# A user id with no passwd entry, and the scripts that the tests run inside.
CONFINED = ("--user=54321:54321", "--passwd=false", f"--volume={SCRIPTS}:/checks:ro")


def last_json(done):
    """vLLM logs to standard output, so a script's answer is its last line."""
    return json.loads(done.stdout.splitlines()[-1])
