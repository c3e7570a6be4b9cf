"""A server that answers with what a real vLLM wrote, for what llama.cpp cannot show and no CPU can serve.

It takes llama.cpp's place in server.sh. It tells replayed_bench.py a speed, which is one of the release's
--speeds for each of its starts, so that no test hangs on the machine's own.
The variable SPEED multiplies them, and one that is no number makes the server crash under load.
"""

import argparse
import gzip
import json
import os
import re
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CAPTURED = Path(__file__).parents[3] / "samples" / "vllm-0.35.0"
HEADER = "(EngineCore pid=2063) WARNING 12-25 04:08:00 [jit_monitor.py:143] "


class Handler(BaseHTTPRequestHandler):
    finished = 0
    profiles = 0

    def do_GET(self):
        metrics = (CAPTURED / "full.before.prom").read_text()
        counted = re.sub(
            r"(?m)^(vllm:request_success_total\S+) \S+", rf"\1 {Handler.finished}", metrics, count=1
        )
        model = {"id": "glm", "tags": [options.tags]}
        self.answer(counted if self.path == "/metrics" else json.dumps({"data": [model]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("_profile"):
            self.profile()
        elif body.get("stream") and "prompt" in body:
            Handler.finished += 1
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
            self.answer(f"data: {json.dumps({'choices': [{}], 'usage': usage})}\n\ndata: [DONE]\n\n")
        elif self.path == "/v1/completions":
            if os.environ.get("SPEED", "").isalpha():
                os._exit(1)
            if Handler.finished == options.compiles_at:
                print(f"{HEADER}Triton kernel JIT compilation during inference: _a_kernel.", flush=True)
            Handler.finished += body["requests"]
            starts = Path("starts").read_text().split().count(options.tags)
            speed = options.speeds[(starts - 1) % len(options.speeds)]
            self.answer(str(speed * float(os.environ.get("SPEED", "1"))))
        elif "tools" in body:
            self.answer(json.loads((CAPTURED / "strict-tool-call.json").read_text())["reply"])
        else:
            print(Path("says").read_text() if Path("says").exists() else "", flush=True)
            self.chat(body["messages"][0]["content"])

    def chat(self, prompt):
        while options.drips:
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            time.sleep(0.05)
        text = "#### 0" if options.wrong else "#### 42" if "42" in prompt else "#### 4"
        self.answer(json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}))

    def profile(self):
        if "--profiler-config" not in os.environ["KILN_SERVE_ARGS"]:
            self.send_error(404)
            return
        Handler.profiles += 1
        names = ["marlin_moe_wna16::Marlin<>", "nvjet_tst_64x8_64x16_4x1_v_bz_TNT"]
        for rank in (0, 1) if self.path == "/stop_profile" else ():
            events = [
                {"cat": "kernel", "name": name, "tid": 7, "ts": 1e4 * n, "dur": 1000 * (n + 1) + rank}
                for n, name in enumerate(names)
            ]
            path = Path(
                "traces",
                f"dp0_pp0_tp{rank}_pcp0_dcp0_ep{rank}_rank{rank}.{Handler.profiles}.pt.trace.json.gz",
            )
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
        self.answer("")

    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--port", type=int)
parser.add_argument("--tags")
parser.add_argument("--speeds", type=json.loads, default=[1, 1.001, 0.999])
parser.add_argument("--log", default="control")
parser.add_argument("--compiles-at", type=int)
parser.add_argument("--wrong", action="store_true")
parser.add_argument("--drips", action="store_true")
options, _ = parser.parse_known_args()
log = (CAPTURED / f"{options.log}.log").read_text()
print(log.partition("Application startup complete.")[0] + "Application startup complete.", flush=True)
ThreadingHTTPServer(("127.0.0.1", options.port), Handler).serve_forever()
