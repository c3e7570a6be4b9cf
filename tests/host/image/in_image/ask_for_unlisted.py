"""Send a strict server a request whose kernel is not in the image, and print what the client is told."""

import json
import sys
from pathlib import Path

from kiln.errors import KilnError
from kiln_vllm.selftest import server

model, *flags = *sys.argv[1:], "--max-logprobs=100"
with server.serve(Path(model), Path("/cache/log"), flags, {"KILN_STRICT_KERNELS": "1"}, 600) as running:
    try:
        told = running.post("/v1/completions", prompt=[500], max_tokens=1, logprobs=100)
    except KilnError as error:
        told = str(error)
print(json.dumps(told))
