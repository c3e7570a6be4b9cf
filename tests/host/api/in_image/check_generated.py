"""No generated request gets a 5xx, hangs, or keeps the next from its answer.

KILN_API_SEEDS=START:STOP chooses the requests, one for each seed.
"""

import http.client
import json
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from generated import Generator

SEEDS = range(*map(int, os.environ.get("KILN_API_SEEDS", "0:400").split(":")))
IN_FLIGHT = 48
# A stream has sent its status by the time that it fails.
FAILED_EVENT = re.compile(r'^(event: error|data: \{"error")', re.MULTILINE)


def test_generated_requests(server):
    generator = Generator(json.loads(server.call("GET", "/openapi.json").text), server.script)
    faults = []

    def send(seed):
        if len(faults) > 40:
            return None
        method, path, body = generator.request(seed)
        try:
            status, text = server.call(method, path, body)
        except (OSError, http.client.HTTPException) as error:
            status, text = 599, repr(error)
        if status >= 500 or FAILED_EVENT.search(text) or not server.answers():
            faults.append(
                f"seed {seed}: {method} {path} {json.dumps(body)[:500]} gave {status} {text[-250:]!r}"
            )
        return method, path, status

    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        sent = list(filter(None, pool.map(send, SEEDS)))
    statuses = Counter(status for *_, status in sent)
    print(f"seeds {SEEDS}: {len({each[:2] for each in sent})} routes, statuses {dict(statuses)}")
    assert not faults, "\n".join(faults)
    assert len(sent) == len(SEEDS) and statuses[200] > len(sent) / 4
