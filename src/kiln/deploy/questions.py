"""The host's side of the two programs that run in a container: `probe` and `weights.survey`."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from kiln.deploy.client import Said
from kiln.deploy.observed import server_port
from kiln.deploy.render import spec
from kiln.errors import KilnError
from kiln.formats import flags
from kiln.formats.schema import Json
from kiln.formats.secrets import mask
from kiln.release.weights import survey
from kiln.release.weights.listing import Listing

# Runs a container's python3 with these arguments, for at most so many seconds.
Python = Callable[[list[str], float | None], Said]
_PROBE = Path(__file__).with_name("probe.py")
_CLIENT_SECONDS = 60
_QUICK_SECONDS = 1800


def _ask(python: Python, program: Path, question: Json, seconds: float | None) -> Json:
    said = python(["-I", "-c", program.read_text(), json.dumps(question)], seconds)
    if not (said.ok and (line := re.search(r"^kiln-answer (\{.*)$", said.output, re.MULTILINE))):
        return {"fault": mask(f"python3 in the container {said.describe()}")}
    answer: Json = json.loads(line[1])
    return answer


def server_fault(python: Python, args: Sequence[str], question: str, seconds: float) -> str | None:
    """Why the server with these arguments does not have `health`, make a `completion`, or fall `idle`."""
    given = flags.parse(args)
    certificate, keys = given.get("ssl-certfile"), given.get("api-key")
    mutual = certificate and given.number("ssl-cert-reqs", 0) == 2
    server = {
        "port": server_port(args),
        "tls": bool(certificate),
        "certificate": [certificate, given.get("ssl-keyfile", "")] if mutual else None,
        "key": keys[0] if isinstance(keys, list) else keys,
    }
    asked = {"question": question, "seconds": seconds, "server": server}
    fault: str | None = _ask(python, _PROBE, asked, seconds + _CLIENT_SECONDS)["fault"]
    return fault and mask(fault)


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
    answer = _ask(python, Path(survey.__file__), question, None if unbounded else _QUICK_SECONDS)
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
