#!/usr/bin/python3 -I
"""The `vllm` of the small images: `vllm serve MODEL FLAGS` becomes llama.cpp's server."""

import os
import runpy
import sys
from pathlib import Path

SPELT = {
    "--served-model-name": "--alias",
    "--ssl-certfile": "--ssl-cert-file",
    "--ssl-keyfile": "--ssl-key-file",
}

if " odd:" in Path("/flags").read_text():
    runpy.run_path("/site/odd_server.py")
model, *given = sys.argv[2:]
words = [SPELT.get(part, part) for word in given for part in word.split("=", 1)]
words += Path("/flags").read_text().split()
if (key := os.environ.get("VLLM_API_KEY")) and "--api-key" not in given:
    words += ["--api-key", key]
program = Path("/site/llama-server").read_text()
fixed = (
    "--host 0.0.0.0 --port 8000 --threads 1 --poll 0 --no-warmup --parallel 2 --ctx-size 2048 --cache-ram 0"
)
fixed += " --no-webui --offline --fit off --metrics"
os.execv(program, [program, "--model", f"{model}/model.gguf", *fixed.split(), *words])
