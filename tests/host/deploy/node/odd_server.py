"""A server with the faults that no real one has on demand. /flags names its release, fault and port."""

import json
import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_, NAME, FAULT, *PORT = Path("/flags").read_text().split()
KEY = None if FAULT == "odd:open" else os.environ.get("VLLM_API_KEY")
FEATURES = """kiln_feature_active{feature="fast-load",rank="0",reason=""} 1.0
kiln_feature_active{feature="fused-decode",rank="3",reason="needs \\"sm_90\\""} 0.0
"""


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        metrics = FEATURES if FAULT == "odd:inactive" else ""
        self.reply(200, metrics if self.path == "/metrics" else {"data": [{"id": "small", "tags": [NAME]}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if KEY and self.headers["Authorization"] != f"Bearer {KEY}":
            self.reply(401, {})
        elif body["prompt"] is None or Path("/tmp/wedged").exists():
            self.reply(500 if body["prompt"] else 400, {})
        elif FAULT == "odd:hangs":
            print("a completion hangs", flush=True)
            time.sleep(3600)
        else:
            self.reply(200, {"choices": [{"text": "four"}], "usage": {"completion_tokens": 1}})


def stop(*_):
    print("told to stop", flush=True)
    threading.Timer(4 if FAULT == "odd:drains" else 0, os._exit, [0]).start()


signal.signal(signal.SIGTERM, stop)
ThreadingHTTPServer(("", int(PORT[0]) if PORT else 8000), Handler).serve_forever()
