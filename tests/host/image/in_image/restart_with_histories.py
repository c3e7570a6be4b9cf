"""Serve four times on one /cache, and print how much of one prompt each server had cached."""

import json
import re
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats import server_log
from kiln_vllm.selftest import server

model, *flags = sys.argv[1:]
# The GPU holds two of these prompts.
flags += ["--max-model-len=2048", "--num-gpu-blocks-override=40", "--enable-prompt-tokens-details"]
flags += ["--kv-offloading-size=0.1", "--enforce-eager"]
PROMPT, told = 1000, {}


@contextmanager
def serve(*more):
    env = {"KILN_HISTORY_STORE": "1", "KILN_STRICT_KERNELS": "1"}
    with server.serve(Path(model), Path("/tmp/server.log"), [*flags, *more], env, 600) as running:
        yield running
        assert not re.search(f"{server_log.CRASH}|{server_log.FALLBACK}|stays pageable", running.log())


def cached(running, word=500, **more):
    reply = running.post("/v1/completions", prompt=[word] * PROMPT, max_tokens=2, **more)
    return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


with serve() as running:
    told["at first"] = cached(running)
    for word in range(501, 504):
        cached(running, word)
    told["after eviction"] = cached(running)
    # These reach vLLM's connector, and must not end the engine. The first is refused, twice under one name.
    for max_tokens in (10**6, 10**6, 1):
        for odd in ({"do_remote_prefill": True}, {"kv_load_tiers": [{"medium": 1}], "max_load_tokens": "a"}):
            with suppress(KilnError):
                body = {"prompt": [7] * 200, "max_tokens": max_tokens, "request_id": "same"}
                running.post("/v1/completions", kv_transfer_params=odd, **body)
    cached(running, 504)
    running.process.terminate()
    told["exit status"] = running.process.wait()
    told["said"] = re.findall(r"kiln: (host cache|history store): (?!none)", running.log())
with serve("--served-model-name=other") as running:
    told["with a salt"] = cached(running, cache_salt="salt")
    told["after a restart"] = cached(running)
    told["the last before the stop"] = cached(running, 504)
with serve("--seed=1") as running:
    told["with another flag"] = cached(running)
config = Path(model, "config.json")
config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 1e-4}))
with serve() as running:
    told["with another model"] = cached(running)
told["left in /dev/shm"] = [path.name for path in Path("/dev/shm").glob("vllm_offload*")]
print(json.dumps(told))
