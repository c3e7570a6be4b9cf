"""The kinds of line in a ledger. docs/operate/ledger.md describes each."""

import getpass
import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.formats.launch import NOT_TEXT, Launch
from kiln.formats.schema import Json
from kiln.release.ledger import site
from kiln.release.oci.names import Reference
from kiln.release.weights.listing import Listing
from kiln.system import programs, times

DEPLOYED, FAILED, INTERRUPTED = "deployed", "failed", "interrupted"
SEVERITIES = ("unknown", "negligible", "low", "medium", "high", "critical")

_MAYBE_TEXT = (str, type(None))
_COMMON: dict[str, tuple[type, ...]] = dict.fromkeys(("time", "action", "channel", "by", "reason"), (str,))
_RELEASE = {
    **_COMMON,
    "image": (str,),
    **dict.fromkeys(("record", "marlin", "model", "revision"), _MAYBE_TEXT),
}
_RELEASE_OPTIONAL = {
    "args": (list,),
    "env": (dict,),
    **dict.fromkeys(("arm", "tag", "signer"), (str,)),
    "evidence": (dict,),
    "weights": (str,),
    "gpus": (int,),
    "bundle": (dict,),
    "unchecked": (list,),
    "deploy": (bool,),
    "profile": (list,),
}
_ANY_RELEASE = _RELEASE | _RELEASE_OPTIONAL
_POLICY = {**_COMMON, "signer": _MAYBE_TEXT, "gates": (list, type(None))}
_GATE = {**_COMMON, "candidate": (str,), "control": _MAYBE_TEXT, "evidence": (str,), "passed": (bool,)}
_GATE_SINCE_3 = {"launch": (dict,), **dict.fromkeys(("weights", "arm", "stage"), (str,))}
_SITE = {**_COMMON, "settings": (dict,)}
_WEIGHTS = {**_COMMON, "digest": (str,), "files": (dict,)}
_DEPLOY = {**_COMMON, "image": (str,), "outcome": (str,), "fault": _MAYBE_TEXT, "site": (dict,)}
_NESTED = frozenset(("image", "model", "revision", "args", "env", "unchecked", "profile"))
# For each action, the keys that a line must have and those that it may have.
_KEYS = {
    "pin": (_RELEASE, _ANY_RELEASE),
    "rollback": (_RELEASE, _ANY_RELEASE),
    "policy": (_POLICY, _POLICY | {"changes": (list,), "hardware": (str,), "severity": (str,)}),
    "gate": (_GATE, _GATE | _GATE_SINCE_3),
    "site": (_SITE, _SITE),
    "weights": (_WEIGHTS, _WEIGHTS),
    "deploy": (_DEPLOY, _DEPLOY),
    "stop": (_COMMON, _COMMON),
}


@dataclass(frozen=True)
class _Line:
    time: str
    channel: str
    by: str
    reason: str
    # Times of earlier lines that are later than this line's own, as one clock or the other was wrong.
    after: tuple[str, ...] = field(default=(), compare=False, kw_only=True)

    def to_json(self) -> Json:
        """Those of its fields that a line of its action must have."""
        values = vars(self)
        return {key: values[key] for key in _KEYS[values["action"]][0] if key in values}


@dataclass(frozen=True)
class Policy:
    signer: str | None = None  # a public key, in PEM
    gates: tuple[str, ...] | None = None  # None leaves the choice to `kiln promote`
    hardware: str | None = None  # the GPUs on which another channel's evidence must have been made, or "any"
    severity: str | None = None  # a new release may add no open finding that is this bad or worse


@dataclass(frozen=True)
class Entry(_Line):
    action: str  # "pin" or "rollback"
    image: Reference
    launch: Launch
    record: str | None  # the digest of record.json; None if kiln did not build the image
    marlin: str | None
    arm: str | None = None
    tag: str | None = None  # what the user typed, if not a digest
    signer: str | None = None  # the fingerprint of the key whose signature was checked
    evidence: Json | None = None  # what `kiln promote` judged by; None if ungated
    weights: str | None = None  # the digest of a `weights` line
    gpus: int | None = None  # None in an old line: see `profile.implied_gpus`
    bundle: dict[str, str] | None = None  # for an image in no registry: its `file`, and its `config` digest
    unchecked: tuple[str, ...] = ()  # what an offline rollback could not look at
    deploy: bool = False  # written by `rollback --deploy`, which is unfinished until a `deploy` line follows
    profile: tuple[str, ...] = ()  # the flags of the image's own profile that a runtime must know

    @property
    def release(self) -> tuple[object, ...]:
        """Equal for entries that run the same thing, from whichever repository."""
        launch = self.launch
        env = frozenset(launch.env.items())
        return self.image.digest, launch.model, launch.revision, launch.args, env, self.weights

    @property
    def identity(self) -> str:
        """Names this line in every copy of the ledger, even one whose reasons have been edited."""
        what = json.dumps([self.action, self.image.digest, self.launch.to_json()], sort_keys=True)
        return f"{self.time} {hashlib.sha256(what.encode()).hexdigest()[:8]}"

    @property
    def registry_checks(self) -> tuple[str, ...]:
        """What a registry is asked about this release."""
        parts = {"blobs": True, "record": self.record, "signature": self.signer}
        return tuple(part for part, applies in parts.items() if applies)

    def as_rollback(self, time: str, by: str, reason: str, *, deploy: bool = False) -> "Entry":
        """The line that returns the channel to this release."""
        return replace(self, time=time, action="rollback", by=by, reason=reason, tag=None, deploy=deploy)

    def to_json(self) -> Json:
        extras = {
            "args": list(self.launch.args),
            "env": self.launch.env,
            **{key: getattr(self, key) for key in _RELEASE_OPTIONAL if key not in _NESTED},
            "unchecked": list(self.unchecked),
            "profile": list(self.profile),
        }
        return {
            **{key: getattr(self, key) for key in _COMMON},
            "image": str(self.image),
            "model": self.launch.model,
            "revision": self.launch.revision,
            "marlin": self.marlin,
            "record": self.record,
            **{key: value for key, value in extras.items() if value},
        }

    def report(self) -> Json:
        """For --json: the ledger's line with no key left out, and the digest on its own."""
        line = self.to_json()
        unset: Json = {"args": [], "env": {}, "unchecked": [], "profile": [], "deploy": False}
        return {
            **line,
            **{key: line.get(key, unset.get(key)) for key in _RELEASE_OPTIONAL},
            "digest": self.image.digest,
        }


@dataclass(frozen=True)
class PolicyEntry(_Line):
    policy: Policy
    action: str = "policy"
    # The rest is only what its author saw, and must not undo another branch's change. None means all.
    changes: tuple[str, ...] | None = None

    def to_json(self) -> Json:
        gates = None if self.policy.gates is None else list(self.policy.gates)
        line = {**super().to_json(), "gates": gates, "signer": self.policy.signer}
        line |= {"hardware": self.policy.hardware} if self.policy.hardware else {}
        line |= {"severity": self.policy.severity} if self.policy.severity else {}
        return line if self.changes is None else {**line, "changes": list(self.changes)}


@dataclass(frozen=True)
class GateEntry(_Line):
    """Ties the digest of a run's evidence into the ledger, so that later edits to it show."""

    candidate: str
    control: str | None
    evidence: str
    passed: bool
    action: str = "gate"
    launch: Launch | None = None  # the candidate's. Before version 3 only the evidence says
    weights: str | None = None  # the digest of the candidate's list of weights
    arm: str | None = None  # its name in the plan
    stage: str | None = None  # where it failed, if that was before the gates

    def to_json(self) -> Json:
        extras = {key: getattr(self, key) for key in _GATE_SINCE_3}
        extras["launch"] = self.launch.to_json() if self.launch else None
        return super().to_json() | {key: value for key, value in extras.items() if value}


@dataclass(frozen=True)
class SiteEntry(_Line):
    settings: Json  # only those that change. None unsets one
    action: str = "site"


@dataclass(frozen=True)
class WeightsEntry(_Line):
    """A checkpoint has hundreds of files, so they are listed once, and releases name the list's digest."""

    listing: Listing
    action: str = "weights"

    def to_json(self) -> Json:
        return {**super().to_json(), "digest": self.listing.digest, "files": self.listing.files}


@dataclass(frozen=True)
class DeployEntry(_Line):
    image: str
    outcome: str
    fault: str | None
    site: Json  # the stored settings and the command's flags together
    action: str = "deploy"


@dataclass(frozen=True)
class StopEntry(_Line):
    action: str = "stop"


AnyEntry = Entry | PolicyEntry | GateEntry | SiteEntry | WeightsEntry | DeployEntry | StopEntry


def line_of(entry: AnyEntry) -> Json:
    return {**entry.to_json(), **({"after": list(entry.after)} if entry.after else {})}


def parse_entry(line: dict[str, Any]) -> AnyEntry:
    if "after" in line:
        rest = {key: value for key, value in line.items() if key != "after"}
        return replace(parse_entry(rest), after=_words(line["after"], "after"))
    action = _checked_action(line)
    if action in ("pin", "rollback"):
        return _release(line)
    if action == "gate":
        launch: Json = {"launch": Launch.from_json(line["launch"])} if "launch" in line else {}
        return GateEntry(**line | launch)
    if action == "site":
        site.check(line["settings"])
        return SiteEntry(**line)
    if action == "deploy":
        site.check(line["site"])
        if line["outcome"] not in (DEPLOYED, FAILED, INTERRUPTED):
            raise KilnError(f"outcome cannot be {line['outcome']!r}")
        return DeployEntry(**line)
    if action == "stop":
        return StopEntry(**line)
    common = {key: line[key] for key in _COMMON}
    if action == "weights":
        listing = Listing.from_json(line["files"], "the list of weights")
        if listing.digest != line["digest"]:
            raise KilnError("the list of weights does not have its digest; restore the line from git")
        return WeightsEntry(listing=listing, **common)
    gates, changes = line["gates"], line.get("changes")
    if not all(isinstance(gate, str) and not NOT_TEXT.search(gate) for gate in gates or ()):
        raise KilnError("gates may hold only text")
    if any(name not in ("signer", "gates", "hardware", "severity") for name in changes or ()):
        raise KilnError(f"changes cannot be {changes!r}")
    if (severity := line.get("severity")) not in (None, *SEVERITIES):
        raise KilnError(f"severity cannot be {severity!r}")
    policy = Policy(line["signer"], None if gates is None else tuple(gates), line.get("hardware"), severity)
    return PolicyEntry(policy=policy, changes=None if changes is None else tuple(changes), **common)


def _checked_action(line: dict[str, Any]) -> str:
    """Not `schema.typed`, which is too slow for each of ten thousand lines."""
    action = line.get("action")
    if not isinstance(action, str) or action not in _KEYS:
        raise KilnError(f"the action is {action!r}, not one of {', '.join(_KEYS)}")
    required, known = _KEYS[action]
    # A misspelt key that was skipped could silently drop a demand for a signer.
    for key, value in line.items():
        if key not in known:
            raise KilnError(f"unknown key {key!r}")
        if type(value) not in known[key]:
            raise KilnError(f"{key} cannot be {value!r}")
    if missing := required.keys() - line.keys():
        raise KilnError(f"{', '.join(sorted(missing))} is missing")
    return action


def _release(line: dict[str, Any]) -> Entry:
    launch, image = Launch.from_json(line), Reference.parse(line["image"])
    if not image.digest:
        raise KilnError(f"the image {image} has no digest")
    if line.get("gpus", 1) < 1:
        raise KilnError(f"gpus cannot be {line['gpus']}")
    if "bundle" in line and schema.typed(line["bundle"], dict[str, str], "bundle").keys() != {
        "file",
        "config",
    }:
        raise KilnError("bundle must have a file and a config")
    lists: Json = {key: _words(line[key], key) for key in ("unchecked", "profile") if key in line}
    plain = {key: value for key, value in line.items() if key not in _NESTED}
    return Entry(image=image, launch=launch, **lists, **plain)


def _words(value: object, key: str) -> tuple[str, ...]:
    return tuple(schema.typed(value, list[str], key))


def now() -> str:
    return times.utc(datetime.now(timezone.utc))


def author() -> str:
    """Who is running kiln: their git identity, which reviewers know, or else their login."""
    with suppress(programs.CannotRun):
        if email := programs.run(["git", "config", "user.email"], timeout=30).output.strip():
            return email
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        user = f"uid {os.getuid()}"
    return f"{user}@{os.uname().nodename}"
