"""Clients that call without a pause, each on one connection, and never try again."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

from tests.host.deploy.node import wait_for


@dataclass
class Call:
    user: str
    began: float
    ended: float
    status: object  # or the exception
    reply: bytes


class Agents:
    def __init__(self):
        self.calls, self.over = [], threading.Event()

    def work(self, number, address, body, key):
        connection, turn = http.client.HTTPConnection(*address, timeout=900), 0
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        while not self.over.is_set():
            user, began, turn = f"{number}-{turn}", time.monotonic(), turn + 1
            try:
                connection.request("POST", "/v1/completions", json.dumps({**body, "user": user}), headers)
                response = connection.getresponse()
                status, reply = response.status, response.read()
            except (OSError, http.client.HTTPException) as error:
                status, reply = error, b""
                connection.close()
            self.calls.append(Call(user, began, time.monotonic(), status, reply))
        connection.close()

    def go_on(self, seconds=180):
        """Wait until each has made a whole call from now."""
        now = time.monotonic()
        wait_for(
            lambda: len({call.user.partition("-")[0] for call in self.calls if call.began > now}) == 10,
            seconds,
            pause=0.1,
        )

    @property
    def failed(self):
        return [call for call in self.calls if call.status != 200]


@contextmanager
def ten_agents(address, body, key=None):
    agents = Agents()
    threads = [
        threading.Thread(target=agents.work, args=(n, address, body, key), daemon=True) for n in range(10)
    ]
    for thread in threads:
        thread.start()
    try:
        agents.go_on()
        yield agents
    finally:
        agents.over.set()
        for thread in threads:
            thread.join(30)
