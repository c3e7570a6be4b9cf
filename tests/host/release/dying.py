"""`python -m tests.host.release.dying N COMMAND...` runs kiln, and is killed at a write's Nth step."""

import itertools
import os
import signal
import sys

from kiln.cli import main
from kiln.release.ledger import ledger_file
from kiln.system import files, locks

STEPS = {"open", "flock", "ftruncate", "write", "fchmod", "fsync", "close", "replace", "unlink"}
WRITERS = {files.__file__, locks.__file__, ledger_file.__file__}


def die_at(step):
    seen = itertools.count(1)

    def watch(frame, event, function):
        is_step = event in ("c_call", "c_return") and function.__name__ in STEPS
        if is_step and frame.f_code.co_filename in WRITERS and next(seen) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


if __name__ == "__main__":
    die_at(int(sys.argv[1]))
    sys.exit(main(sys.argv[2:]))
