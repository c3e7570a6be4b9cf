"""Start a strict server with a flag whose kernel is not in the image, and print why it ends."""

import json
import sys
from pathlib import Path

from kiln.errors import KilnError
from kiln_vllm.selftest import server

model, *flags = *sys.argv[1:], "--max-logprobs=100"
try:
    with server.serve(Path(model), Path("/cache/log"), flags, {"KILN_STRICT_KERNELS": "1"}, 600):
        told = "it started"
except KilnError as error:
    told = str(error)
print(json.dumps(told))
