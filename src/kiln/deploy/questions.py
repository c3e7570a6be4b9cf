"""The host's side of the two programs that run in a container: `probe` and `weights.survey`."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kiln.deploy.observed import server_port
from kiln.deploy.render import spec
from kiln.errors import KilnError
from kiln.formats import flags, hold
from kiln.formats.schema import Json
from kiln.formats.secrets import mask
from kiln.release.weights import survey
from kiln.release.weights.listing import Listing
from kiln.system.programs import Finished

# Runs a container's python3 with these arguments, for at most so many seconds.
Python = Callable[[list[str], float | None], Finished]
_PROBE = Path(__file__).with_name("probe.py")
_CLIENT_SECONDS = 60
_QUICK_SECONDS = 1800
_LABEL = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*")')
_VARIABLES = """import json, os, sys
print("kiln-answer", json.dumps({name: os.getenv(name) for name in json.loads(sys.argv[1])}))"""

_TEXTS = """import json, sys
texts = {name: open(path, encoding="latin-1").read() for name, path in json.loads(sys.argv[1]).items()}
print("kiln-answer", json.dumps(texts))"""

_IS_READY = f"""import json, os, sys, time
path, deadline = os.environ["{hold.VARIABLE}"] + "{hold.READY}", time.monotonic() + float(sys.argv[1])
while not os.path.exists(path) and time.monotonic() < deadline:
    time.sleep(0.1)
print("kiln-answer", json.dumps(dict(ready=os.path.exists(path))))"""
# This takes the files of the channel's earlier deploys too.
_END_HOLD = f"""import glob, os
for path in glob.glob(os.environ["{hold.VARIABLE}"].rpartition(".")[0] + ".*"):
    os.remove(path)
print("kiln-answer", dict())"""


def _ask(python: Python, program: str, question: object, seconds: float | None) -> Json:
    """Raises KilnError if the program could not be run, which says nothing of the server."""
    said = python(["-I", "-c", program, json.dumps(question)], seconds)
    if not (said.ok and (line := re.search(r"^kiln-answer (\{.*)$", said.output, re.MULTILINE))):
        raise KilnError(mask(f"python3 in the container {said.describe()}"))
    answer: Json = json.loads(line[1])
    return answer


def _probe(python: Python, given: flags.Flags, question: str, seconds: float, **more: str) -> Any:
    certificate, keys = given.get("ssl-certfile"), given.get("api-key")
    mutual = certificate and given.number("ssl-cert-reqs", 0) == 2
    server = {
        "port": server_port(given),
        "tls": bool(certificate),
        "certificate": [certificate, given.get("ssl-keyfile", "")] if mutual else None,
        "key": keys[0] if isinstance(keys, list) else keys,
    }
    asked = {"question": question, "seconds": seconds, "server": server, **more}
    return _ask(python, _PROBE.read_text(), asked, seconds + _CLIENT_SECONDS)["answer"]


def server_fault(python: Python, given: flags.Flags, question: str, seconds: float) -> str | None:
    """Why the server lacks `health`, a `completion` or a `refusal`, or is not `idle` or `unconnected`."""
    fault: str | None = _probe(python, given, question, seconds)
    return fault and mask(fault)


def reply(python: Python, given: flags.Flags, message: str) -> str:
    answer: dict[str, str] = _probe(python, given, "chat", _QUICK_SECONDS, message=message)
    if "fault" in answer:
        raise KilnError(mask(f"the server has started, but {answer['fault']}"))
    return answer["text"]


def asks_for_key(python: Python, given: flags.Flags) -> bool:
    """False also for a server that cannot be asked, such as one with no Python."""
    try:
        return not server_fault(python, given, "refusal", 5)
    except KilnError:
        return False


def own_metrics(python: Python, given: flags.Flags) -> str:
    return str(_probe(python, given, "own_metrics", 10))


def states(metrics: str, gauge: str, *keys: str) -> list[Json]:
    """Each series of a gauge that is 1 for what is active, with these labels. An older image has none."""
    found = []
    for labels, value in re.findall(rf"^{gauge}\{{(.*)\}} (\S+)$", metrics, re.MULTILINE):
        named = {name: json.loads(text, strict=False) for name, text in _LABEL.findall(labels)}
        found.append({key: named.get(key, "") for key in keys} | {"active": float(value) == 1})
    return found


def variables(python: Python, names: Sequence[str]) -> dict[str, str]:
    """The values that the container has for these."""
    found = _ask(python, _VARIABLES, list(names), _CLIENT_SECONDS)
    return {name: value for name, value in found.items() if value is not None}


def texts(python: Python, paths: Json) -> dict[str, str]:
    """What the container has in these files, under the same keys."""
    return _ask(python, _TEXTS, paths, _CLIENT_SECONDS)


def is_ready(python: Python, seconds: float) -> bool:
    """Whether a server that is held has said so, by then."""
    return bool(_ask(python, _IS_READY, seconds, seconds + _CLIENT_SECONDS)["ready"])


def end_hold(python: Python) -> None:
    _ask(python, _END_HOLD, None, _CLIENT_SECONDS)


def weight_faults(
    python: Python, listing: Listing | None, *, every_byte: bool = False, changed_since: float | None = None
) -> list[str]:
    """How the container's weights differ from the list. With no list, whether there are any at all."""
    question = {
        "folder": spec.MODEL,
        "every_byte": every_byte,
        "names": listing.spot_checks() if listing else [],
        "changed_since": changed_since,
    }
    unbounded = every_byte or changed_since is not None
    try:
        answer = _ask(
            python, Path(survey.__file__).read_text(), question, None if unbounded else _QUICK_SECONDS
        )
    except KilnError as error:
        answer = {"fault": str(error)}
    if "fault" in answer:
        raise KilnError(f"cannot look at the weights: {answer['fault']}")
    found: dict[str, Json] = answer["files"]
    if not found:
        return ["there are no files"]
    if listing:
        return listing.differences(found)
    return [
        f"{name} {file['fault']}"
        for name, file in found.items()
        if "fault" in file and name.endswith(".safetensors")
    ]
