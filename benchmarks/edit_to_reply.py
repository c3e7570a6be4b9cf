"""Time what `kiln run` adds to the server's own start, from a saved patch edit to the first reply.

    ./kiln run --once && python3 benchmarks/edit_to_reply.py [--format podman] [-- --enforce-eager]

The edit is made in a copy of the checkout. The server runs on the hollow GPU, with an empty cache each time.
Its own start is a bare `run` of the same container, asked from outside until it replies.
"""

import argparse
import http.client
import json
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from kiln.build import source

PATCH, LINE = "patches/fast-load.patch", "+            scale = batch.mT"
REQUEST = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})


def replies(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    with suppress(OSError, http.client.HTTPException):
        connection.request("POST", "/v1/chat/completions", REQUEST, {"Content-Type": "application/json"})
        return connection.getresponse().status == 200
    return False


def with_kiln(checkout, runtime, name, words):
    """The seconds to the reply, those before the container was made, and the command that made it."""
    text = (checkout / PATCH).read_text()
    assert LINE in text, f"{PATCH} no longer holds the line that this edits"
    (checkout / PATCH).write_text(text.replace(LINE, f"{LINE}  # {uuid.uuid4()}"))
    start, before = time.perf_counter(), None
    command = [checkout / "kiln", "run", f"--format={runtime}", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            for line in run.stdout:
                sys.stderr.write(line)
                if line.startswith("kiln: starting sha256:"):
                    before = time.perf_counter() - start
                elif line.startswith("reply: "):
                    seconds = time.perf_counter() - start
                    [client] = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
                    bare = Path(f"/proc/{client}/cmdline").read_text().split("\0")[:-1]
                    return seconds, before, bare
        finally:
            run.terminate()
            run.communicate()
    sys.exit(f"{name} gave no reply")


def by_hand(command, name, port):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        try:
            while not replies(port):
                if run.poll() is not None:
                    sys.exit("the bare server ended")
                time.sleep(0.2)
            return time.perf_counter() - start
        finally:
            subprocess.run([command[0], "kill", name], capture_output=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=("docker", "podman"), default="podman")
    parser.add_argument("server", nargs="*", metavar="ARG", help="for the server, after --")
    args = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    name = f"kiln-run-{port}"
    words = [f"--port={port}", f"--cache-volume={name}", "--", *args.server]
    drop_cache = [args.format, "volume", "rm", "--force", name]
    try:
        with source.staged() as checkout:
            seconds, before, bare = with_kiln(checkout, args.format, name, words)
        subprocess.run(drop_cache, check=True, capture_output=True)
        own = by_hand(bare, name, port)
    finally:
        subprocess.run(drop_cache, capture_output=True)
    figures = {"edit to reply": seconds, "the server alone": own, "added": seconds - own}
    figures |= {"of the first, before the container": before, "ratio": seconds / own}
    print(json.dumps({what: round(figure, 2) for what, figure in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
