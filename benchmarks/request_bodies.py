"""How a running server's time grows with a body's size, and how soon it refuses one past the limit.

A stream runs meanwhile, and its longest pause is reported. The key is taken from VLLM_API_KEY.
"""

import argparse
import json
import os
import statistics
import sys
import threading
import time
import urllib.error
import urllib.request
from itertools import pairwise
from typing import Any

from kiln.system.text import table

TEXT = "the quick brown fox jumps over the lazy dog\n" * 23  # 1 kB
TURNS, ROUNDS = 40, 5
COUNT = "/v1/messages/count_tokens"


def opened(url: str, body: bytes | None = None) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.getenv('VLLM_API_KEY')}"}
    try:
        return urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=600)
    except urllib.error.HTTPError as error:
        return error


def history(model: str, turns: int, image_bytes: int = 0) -> bytes:
    image = {"type": "image", "source": {"type": "base64", "data": "A" * image_bytes}}
    result = [{"type": "text", "text": TEXT}, *[image] * bool(image_bytes)]
    turn = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]},
    ]
    return json.dumps({"model": model, "messages": turn * turns}).encode()


def timed(url: str, body: bytes) -> tuple[int, float]:
    seconds = []
    for _ in range(ROUNDS):
        start = time.monotonic()
        with opened(url, body) as response:
            response.read()
        seconds.append(time.monotonic() - start)
    return response.status, statistics.median(seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="as in http://127.0.0.1:8000")
    url = parser.parse_args().url
    model = json.load(opened(f"{url}/v1/models"))["data"][0]["id"]
    bodies = {
        "text": history(model, TURNS),
        "ten times the text": history(model, 10 * TURNS),
        "screenshots": history(model, TURNS, 60_000),
        "ten times the screenshots": history(model, 10 * TURNS, 60_000),
        "past the limit": history(model, TURNS, 900_000),
    }
    arrivals, done = [time.monotonic()], threading.Event()
    endless = {"model": model, "prompt": "hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}

    def listen() -> None:
        with opened(f"{url}/v1/completions", json.dumps(endless).encode()) as stream:
            while stream.readline() and not done.is_set():
                arrivals.append(time.monotonic())

    threading.Thread(target=listen, daemon=True).start()
    time.sleep(2)
    rows, taken = [["body", "MB", "status", "seconds", "the stream's longest pause"]], []
    for name, body in bodies.items():
        first = len(arrivals) - 1
        status, seconds = timed(url + COUNT, body)
        pause = max(b - a for a, b in pairwise([*arrivals[first:], time.monotonic()]))
        rows.append([name, f"{len(body) / 1e6:.2f}", str(status), f"{seconds:.3f}", f"{pause:.2f}"])
        taken.append(seconds)
    done.set()
    table(rows)
    return int(taken[1] > 20 * taken[0] or taken[3] > 20 * taken[2] or taken[4] > 1)


if __name__ == "__main__":
    sys.exit(main())
