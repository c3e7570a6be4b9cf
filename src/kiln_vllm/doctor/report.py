"""Print findings as they come, or as one JSON document at the end."""

import dataclasses
import json
from collections.abc import Iterable

from kiln.system.text import table
from kiln_vllm.doctor.finding import Finding

SCHEMA = 1


def show(arm: str, findings: Iterable[tuple[str, Finding]], as_json: bool) -> bool:
    """Whether no check failed."""
    checks = {}
    for name, finding in findings:
        checks[name] = dataclasses.asdict(finding)
        if not as_json:
            first, *more = [*finding.detail.split("\n"), *filter(None, finding.mend.split("\n"))]
            table([(finding.status, name, first), *(("", "", line) for line in more)], "", widths=(4, 13))
    passed = all(check["status"] != "fail" for check in checks.values())
    if as_json:
        print(json.dumps({"schema": SCHEMA, "arm": arm, "ok": passed, "checks": checks}, indent=2))
    return passed
