"""The load generator for replayed_vllm.py: a real vLLM's timings, at the speed that the server names.

A run starts it dozens of times, and http.client takes longer to import than all the rest takes to run.
"""

import json
import socket
import sys

given = dict(word.removeprefix("--").partition("=")[::2] for word in sys.argv[1:])
if "help" in given:
    sys.exit()
requests = int(given["num-prompts"])
body = json.dumps({"requests": requests})
with socket.create_connection((b"127.0.0.1", int(given["base-url"].rpartition(":")[2]))) as server:
    server.sendall(f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    speed = float(server.makefile().read().rpartition("\n")[2])
with open(given["captured"]) as file:  # noqa: PTH123
    real = json.load(file)
result = {key: real[key] / speed for key in ("duration", "mean_ttft_ms", "mean_tpot_ms")}
lengths = {f"{side}_lens": [int(given[f"random-{side}-len"])] * requests for side in ("input", "output")}
text = json.dumps({"completed": requests, **result, **lengths})
# A runtime copies the two outputs apart, so the Rust client's log can arrive in the middle of its result.
print(text[:20], end="", flush=True)
print("INFO saved benchmark results", file=sys.stderr, flush=True)
print(text[20:])
