import subprocess
import sys

import pytest

from kiln.errors import KilnError
from kiln_vllm.selftest.server import Server

LOG = """\
(APIServer pid=1) WARNING 12-25 11:50:08 [system_utils.py:289] Found ulimit of 20000, which causes OSError: 24
(EngineCore pid=2) ERROR 12-25 11:51:10 [core.py:1808] RuntimeError: the cause
RuntimeError: Engine core initialization failed.
"""


def test_a_failed_start_gives_its_first_error_and_not_a_warning_that_quotes_one(tmp_path):
    (tmp_path / "log").write_text(LOG)
    with subprocess.Popen([sys.executable, "-c", "exit(3)"]) as process:
        process.wait()
    with pytest.raises(KilnError, match=r"ended with status 3: .* RuntimeError: the cause$"):
        Server(0, tmp_path / "log", process, 0).wait_until_healthy()
