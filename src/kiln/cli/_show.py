"""Ledger entries and tables, for a person."""

import json
import shlex

from kiln.formats.launch import Launch
from kiln.formats.schema import Json
from kiln.formats.secrets import mask_json
from kiln.release.ledger import site
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry, Policy
from kiln.release.signing.keys import fingerprint
from kiln.system.text import columns


def model(launch: Launch) -> str:
    return f"{launch.model or 'not named'}{f' at {launch.revision}' if launch.revision else ''}"


def demands(policy: Policy) -> str:
    signer = [f"signer {fingerprint(policy.signer)}"] if policy.signer else []
    gates = [f"gates {', '.join(policy.gates)}"] if policy.gates else []
    hardware = [f"evidence from {policy.hardware} hardware"] if policy.hardware else []
    scan = [f"no new finding of severity {policy.severity} or worse"] if policy.severity else []
    return "; ".join(signer + gates + hardware + scan) or "no signer, and the default gates"


def site_rows(settings: Json) -> list[tuple[str, object]]:
    def shown(value: object) -> str:
        if isinstance(value, list):
            return shlex.join(value)
        return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)

    return [(site.flag(key), shown(value)) for key, value in settings.items()]


def launch_rows(launch: Launch) -> list[tuple[str, str]]:
    variables = [f"{name}={value}" for name, value in mask_json(launch.env).items()]
    given = {"args": mask_json(launch.args), "env": variables}
    return [(title, shlex.join(words)) for title, words in given.items() if words]


def release_lines(entry: Entry) -> list[str]:
    return [entry.channel, *columns(release_rows(entry))]


def pinned_json(channel: Channel) -> Json:
    if channel.current:
        return channel.current.report()
    return {"channel": channel.name, "image": None, "digest": None}


def release_rows(entry: Entry) -> list[tuple[str, object]]:
    launch, evidence = entry.launch, entry.evidence
    return [
        ("image", entry.image),
        ("arm", entry.arm)
        if entry.record
        else ("record", "no record: kiln cannot say what is in this image"),
        ("Marlin", entry.marlin),
        ("model", model(launch)),
        ("weights", entry.weights),
        ("bundle", entry.bundle["file"] if entry.bundle else None),
        *launch_rows(launch),
        ("gates", f"passed, evidence {evidence.get('evidence')}" if evidence else "ungated"),
        ("gated on", evidence.get("hardware") if evidence else None),
        ("gated for", evidence.get("from") if evidence else None),
        ("signer", entry.signer),
        ("not checked", ", ".join(entry.unchecked) or None),
        ("rolled back" if entry.action == "rollback" else "pinned", f"{entry.time} by {entry.by}"),
        ("reason", entry.reason or None),
    ]
