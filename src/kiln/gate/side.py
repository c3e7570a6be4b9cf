"""One side of the comparison: an image with its record, its settings and its weights."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from kiln.formats import flags, oci
from kiln.formats.launch import Launch
from kiln.formats.schema import Json

# Evidence, JSON, the ledger and KILN_ROLE spell the baseline "control". It has nothing to do with that arm.
BASELINE, CANDIDATE = "control", "candidate"
ROLE_NAMES = {BASELINE: "baseline", CANDIDATE: "candidate"}

# The parts of a record that say what computes, beside its patches and layers.
_COMPUTING = ("versions", "packages", "compiler_flags", "marlin", "serve")


@dataclass(frozen=True)
class Side:
    role: str
    image: str  # REPO@sha256:...
    record: Mapping[str, Any] | None = None
    launch: Launch = field(default_factory=Launch)
    weights: str | None = None  # the digest of its list of weights
    arm: str | None = None  # its name among the plan's [[arms]]
    bundle: str | None = None  # the file that holds the image, at a site with no registry

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Side":
        since_3 = (stored.get(key) for key in ("weights", "arm", "bundle"))
        launch = Launch.from_json(stored["launch"])
        return cls(stored["role"], stored["image"], stored["record"], launch, *since_3)

    def to_json(self) -> Json:
        return vars(self) | {"launch": self.launch.to_json()}

    def describe(self) -> str:
        return shlex.join([self.short_digest, *self.launch.as_options()])

    def may_be(self, digest: str, launch: Launch | None, weights: str | None) -> bool:
        """Whether these name the same candidate. What was not recorded, as None, could have been the same."""
        same_weights = None in (weights, self.weights) or weights == self.weights
        return digest == self.digest and launch in (None, self.launch) and same_weights

    def may_equal(self, other: "Side") -> bool:
        return self.may_be(other.digest, other.launch, other.weights)

    @property
    def name(self) -> str:
        return f"arm {self.arm}" if self.arm else ROLE_NAMES[self.role]

    @property
    def digest(self) -> str:
        return self.image.rpartition("@")[2]

    @property
    def short_digest(self) -> str:
        return oci.short(self.digest)

    @property
    def patches(self) -> dict[str, str]:
        patches = (self.record or {}).get("patches", [])
        return {patch["name"].removesuffix(".patch"): patch["sha256"] for patch in patches}

    @property
    def profile_flags(self) -> flags.Flags:
        return flags.parse((self.record or {}).get("serve", {}).get("args", []))

    @property
    def site_flags(self) -> flags.Flags:
        return flags.parse(self.launch.args)

    @property
    def serve_flags(self) -> flags.Flags:
        return self.site_flags.over(self.profile_flags)

    @property
    def env(self) -> dict[str, str]:
        return {**(self.record or {}).get("serve", {}).get("env", {}), **self.launch.env}


def numeric_differences(baseline: Side, candidate: Side, neutral_patches: Collection[str]) -> list[str]:
    """Why the candidate may compute other numbers than the baseline. Any doubt counts as a reason."""
    if baseline.record is None or candidate.record is None:
        return ["an image has no record"]
    reasons = [key for key in _COMPUTING if baseline.record.get(key) != candidate.record.get(key)]
    if (baseline.launch, baseline.weights) != (candidate.launch, candidate.weights):
        reasons.append("the model or the site's arguments")
    ours, theirs = candidate.patches, baseline.patches
    patches = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    reasons += [f"patch {name}" for name in patches if name not in neutral_patches]
    # A rewritten kernel of kiln's shows only as a changed layer. Patches have a layer of their own.
    ours, theirs = _layers(candidate.record), _layers(baseline.record)
    layers = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return reasons + [f"layer {name}" for name in layers if not (patches and "patch" in name)]


def _layers(record: Mapping[str, Any]) -> dict[str, str]:
    return {layer["name"]: layer["digest"] for layer in record.get("layers", [])}
