"""Where a server's processes leave their reports on features and tiers, for its metrics and for kiln-doctor.

It is a file in memory that the entry point opens. So it needs no disk, and ends with the server.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from kiln.formats import features
from kiln.formats.features import Report
from kiln_vllm.histories.tiers import Tier

_VARIABLE = "KILN_FEATURE_REPORTS"
_NAME = "kiln-feature-reports"
_TIER = "kiln tier "


def start(expected: Iterable[Report | Tier]) -> dict[str, str]:
    """Open the file in this process, which then becomes the server. Returns the variable that names it."""
    descriptor = os.memfd_create(_NAME, 0)
    os.write(descriptor, _text(expected).encode())
    return {_VARIABLE: f"/proc/{os.getpid()}/fd/{descriptor}"}


def append(reports: Iterable[Report | Tier]) -> None:
    """A server that the entry point did not start has only its log, and so has a rank on another machine."""
    with suppress(KeyError, OSError), Path(os.environ[_VARIABLE]).open("a") as file:
        file.write(_text(reports))


def of_this_server() -> list[Report]:
    return _read(Path(os.environ[_VARIABLE])) if _VARIABLE in os.environ else []


def tiers() -> list[Tier]:
    """The latest word on each of this server's."""
    lines = Path(os.environ[_VARIABLE]).read_text().splitlines() if _VARIABLE in os.environ else []
    told = (Tier(**json.loads(line.removeprefix(_TIER))) for line in lines if line.startswith(_TIER))
    return list({tier.name: tier for tier in told}.values())


def of_running_server() -> list[Report] | None:
    """Those of a server that this user runs in this container, if there is one."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for path in (process / "fd").iterdir():
                if os.readlink(path).startswith(f"/memfd:{_NAME}"):  # noqa: PTH115
                    return _read(path)
    return None


def _read(path: Path) -> list[Report]:
    return features.states(features.parse(path.read_text().splitlines()))


def _text(reports: Iterable[Report | Tier]) -> str:
    lines = (each.line if isinstance(each, Report) else _TIER + json.dumps(asdict(each)) for each in reports)
    return "".join(f"{line}\n" for line in lines)
