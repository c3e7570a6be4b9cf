"""Start a server that must wait for its turn, and print its log as it stood then and once it has served."""

import json
import sys
import threading
import time
from pathlib import Path

from kiln_vllm.selftest import server

model, *flags = *sys.argv[1:], "--enforce-eager"
hold, log, told = Path("/cache/hold"), Path("/cache/log"), {}


def give_it_its_turn():
    while not Path("/cache/hold.ready").exists():
        time.sleep(0.1)
    time.sleep(2)
    told["waiting"] = log.read_text()
    hold.unlink()


hold.touch()
threading.Thread(target=give_it_its_turn, daemon=True).start()
with server.serve(Path(model), log, flags, {"KILN_HOLD": str(hold)}, 600):
    told["serving"] = log.read_text()
print(json.dumps(told))
