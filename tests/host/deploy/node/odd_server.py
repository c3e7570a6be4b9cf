"""A server with the faults that no real one has on demand. /flags names its release, fault and port."""

import argparse
import hashlib
import json
import os
import signal
import ssl
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_, NAME, FAULT, *PORT = Path("/flags").read_text().split()
KEY = None if FAULT == "odd:open" else os.environ.get("VLLM_API_KEY")
FEATURES = """kiln_feature_active{feature="fast-load",rank="0",reason=""} 1.0
kiln_feature_active{feature="fused-decode",rank="3",reason="needs \\"sm_90\\""} 0.0
"""
TIERS = """kiln_history_tier_active{reason="",tier="host-cache"} 1.0
kiln_history_tier_active{reason="/cache is full",tier="store"} 0.0
"""
STOPPING = threading.Event()


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        metrics = {"odd:inactive": FEATURES, "odd:no-store": TIERS}.get(FAULT, "")
        self.reply(200, metrics if self.path == "/metrics" else {"data": [{"id": "small", "tags": [NAME]}]})

    def do_POST(self):
        if self.path == "/quick":
            self.reply(200, "quick")
            return
        data = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(data)
        if "user" in body:  # the volume shows which releases ran it
            with Path("/cache/ran").open("a") as file:
                file.write(f"{body['user']} {NAME}\n")
        if KEY and self.headers["Authorization"] != f"Bearer {KEY}":
            self.reply(401, {})
        elif STOPPING.is_set():
            self.reply(503, {})
        elif body["prompt"] is None or FAULT == "odd:fails" or Path("/tmp/wedged").exists():
            self.reply(500 if body["prompt"] else 400, {})
        elif body["prompt"] == "crash":
            os._exit(1)
        elif FAULT == "odd:hangs":
            print("a completion hangs", flush=True)
            time.sleep(3600)
        elif body.get("ignore_eos"):  # at the pace of a real one, whatever the machine's load
            began = time.monotonic()
            self.reply(200, "")
            for number in range(body["max_tokens"]):
                time.sleep(max(0, began + number * 0.015 - time.monotonic()))
                self.wfile.write(b'data: {"choices": [{"index": 0, "text": " word"}]}\n\n')
        elif body.get("stream") and "user" in body:
            self.reply(200, "data: first\n\n")
            self.rfile.read(1)
            print("the client has left", flush=True)
        else:
            time.sleep(body.get("seconds", 0))
            made = {"id": hashlib.sha256(data).hexdigest(), "usage": {"completion_tokens": 1}}
            self.reply(200, {"choices": [{"text": "four"}], **made})


class Server(ThreadingHTTPServer):
    request_queue_size = 2048


def stop(*_):
    print("told to stop", flush=True)
    STOPPING.set()
    threading.Timer(4 if FAULT == "odd:drains" else 0, os._exit, [0]).start()


def wait_for_the_gpus(hold):
    if FAULT == "odd:dies":
        sys.exit("an import fails")
    if FAULT != "odd:never-ready":
        Path(f"{hold}.ready").touch()
    while hold.exists():
        time.sleep(0.02)


parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("host", "port", "ssl-certfile", "ssl-keyfile", "ssl-ca-certs"):
    parser.add_argument(f"--{flag}")
given = parser.parse_known_args()[0]
signal.signal(signal.SIGTERM, stop)
if "KILN_HOLD" in os.environ and Path(os.environ["KILN_HOLD"]).exists():
    wait_for_the_gpus(Path(os.environ["KILN_HOLD"]))
server = Server((given.host or "", int(given.port or (PORT or [8000])[0])), Handler)
if given.ssl_ca_certs:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=given.ssl_ca_certs)
    context.load_cert_chain(given.ssl_certfile, given.ssl_keyfile)
    context.verify_mode = ssl.CERT_REQUIRED
    server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
