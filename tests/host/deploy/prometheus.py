"""Debian's Prometheus and promtool, unpacked rather than installed, so that no service starts."""

import json
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from kiln import deploy
from kiln.build import places
from kiln.build.setup import apt
from tests.host.support.registry import free_port, wait_for_port

MONITORING = Path(deploy.__file__).with_name("monitoring")
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
DASHBOARD_QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def program(name):
    folder = places.cache() / "tools/debian-prometheus"
    if not (folder / "usr/bin" / name).exists():
        # From Debian 13 on, promtool is a package of its own.
        is_apart = subprocess.run(["apt-cache", "show", "promtool"], capture_output=True).returncode == 0
        packages = "prometheus promtool" if is_apart else "prometheus"
        apt.unpack(packages, folder, elsewhere="the tests need Debian's prometheus")
    return folder / "usr/bin" / name


@contextmanager
def scraping(folder, target_port):
    """Prometheus with kiln's own files, but for the port and a shorter interval. Yields `query(PromQL)`."""
    config = shutil.copytree(MONITORING, folder / "monitoring") / "prometheus.yml"
    config.write_text(config.read_text().replace(":8000", f":{target_port}").replace("15s", "3s"))
    port, log = free_port(), folder / "prometheus.log"
    command = [program("prometheus"), f"--config.file={config}", f"--storage.tsdb.path={folder}/series"]
    command.append(f"--web.listen-address=127.0.0.1:{port}")

    def query(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
                return json.load(reply)["data"]["result"]
        except urllib.error.HTTPError as error:
            if error.code != 503:  # it is still starting
                raise
            return []

    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            wait_for_port(port, process, log)
            yield query
        finally:
            process.kill()
