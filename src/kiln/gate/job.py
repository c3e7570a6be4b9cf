"""What a run of the gates is to do, from the ledger and the plan. Nothing is started or stopped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from pathlib import Path

from kiln.deploy import lock, render
from kiln.deploy.nodes import node_for
from kiln.deploy.pinning import pinning
from kiln.errors import KilnError, UsageError
from kiln.formats import target
from kiln.formats.launch import Launch
from kiln.gate import differences
from kiln.gate.evidence import default_root
from kiln.gate.gates import fixed_work
from kiln.gate.judge import approval
from kiln.gate.measure import agent_loop
from kiln.gate.plan import arms, checks, inputs, masking, plan_file
from kiln.gate.plan.model import Arm, Plan
from kiln.gate.run.launchers.base import Launcher
from kiln.gate.run.launchers.commands import Commands, Running
from kiln.gate.run.launchers.container import Container
from kiln.gate.run.shell import Shell
from kiln.gate.side import BASELINE, CANDIDATE, Side, numeric_differences
from kiln.release.ledger import admission, ledger_file
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.site import Site
from kiln.release.oci import site_bundles
from kiln.release.oci.bundle import Bundle
from kiln.release.oci.image import Image
from kiln.release.oci.names import Reference
from kiln.release.signing import signatures
from kiln.release.weights import listing
from kiln.release.weights.listing import Listing
from kiln.system.progress import say

Source = Reference | Path  # an image in a registry, or a bundle


@dataclass(frozen=True)
class Trial:
    """One candidate, and all that its way through the gates needs."""

    candidate: Side
    plan: Plan  # fitted to the candidate's target and context
    differences: list[list[str]]


@dataclass(frozen=True)
class Job:
    ledger: Path
    channel: str
    plan: Plan
    gates: Sequence[str]
    launcher: Launcher
    trials: Sequence[Trial]
    inputs: inputs.Inputs
    root: Path  # where runs are kept
    releases: int  # how many the channel has had
    weights: dict[str, Listing]  # the sides' lists, by digest
    deploy_lock: lock.Store | None

    @property
    def home(self) -> Path:
        """Where runs are kept by default, which every run on this ledger knows."""
        return default_root(self.ledger)


def make(
    ledger: Path,
    name: str,
    source: Source | None,
    *,
    plan_path: Path | None,
    root: Path | None = None,
    launch: Launch,
    names_settings: bool = False,
    weights: Listing | None = None,
    only: Sequence[str] = (),
    plain_http: bool = False,
) -> Job:
    """`source`, `launch` and `weights` are the one candidate, or else what the plan's arms start from.

    As for a pin, the pinned release's arguments and variables stay unless the caller `names_settings`.
    """
    book = ledger_file.read(ledger)
    plan = plan_file.load(plan_path, "podman" if book.get(name).site.runtime == "podman" else "docker")
    masking.remember_secrets(plan)
    if source and plan.arms and all(arm.image for arm in plan.arms):
        raise UsageError(f"every arm has an image of its own, so none would run {source}")
    plan = replace(plan, arms=_chosen(plan.arms, only))
    if not (source or plan.arms):
        raise UsageError(
            "name a candidate, as in `kiln gate CHANNEL REPO@sha256:DIGEST`, or give the plan [[arms]]"
        )
    channel, shell = book.channel(name), Shell(plan_path.absolute().parent if plan_path else Path.cwd())
    entry, gates = channel.pinned(), _gates(plan, channel)
    for idle in checks.idle_keys(plan, plan_file.load(None), gates):
        say(f"warning: {idle}")

    @cache
    def opened(source: Source) -> tuple[Image, str, str | None]:
        """The image, its name on the node, and its bundle."""
        if isinstance(source, Reference):
            image = Image.in_registry(source, plain_http)
            return image, str(image.reference), None
        whole = Bundle(site_bundles.whole(source, ledger))
        return Image(whole, whole.digest), str(Reference(pinning.BUNDLED, whole.digest)), whole.name

    pinned = (
        site_bundles.find(entry.bundle["file"], entry.image.digest, ledger) if entry.bundle else entry.image
    )
    old, _, file = opened(pinned)
    admission.require_same_record(entry, old)
    baseline = Side(BASELINE, str(entry.image), old.record, entry.launch, entry.weights, bundle=file)
    listings = {each.digest: each for each in (channel.listing(entry), weights) if each}

    def trial(arm: Arm | None) -> Trial:
        new, image, file = opened(
            site_bundles.source_of(arm.image, shell.folder) if arm and arm.image else source or pinned
        )
        if channel.policy.signer:  # what may not be pinned may not run on the channel's machine either
            signatures.require_signature(new, channel.policy.signer)
        own = launch
        # The settings of an image that kiln did not build would override a kiln image's profile.
        if not (names_settings or launch.args or launch.env) and (old.record or not new.record):
            own = replace(launch, args=entry.launch.args, env=entry.launch.env)
        shared = pinning.inherit(own, entry)
        own = pinning.inherit(arms.over(arm.launch, shared), entry) if arm else shared
        own.refuse_secrets()  # or `promote` would be the first to, after all the time down
        own.serve_flags().checked()
        if arm and arm.weights:
            listed = listing.load(shell.folder / arm.weights)
            digest: str | None = listings.setdefault(listed.digest, listed).digest
        elif weights and _checkpoint(own) == _checkpoint(shared):
            digest = weights.digest
        else:
            digest = entry.weights if _checkpoint(own) == _checkpoint(entry.launch) else None
        side = Side(CANDIDATE, image, new.record, own, digest, arm.name if arm else None, file)
        return Trial(
            side, _fitted(plan, gates, baseline, side), differences.between(baseline, side, old, new)
        )

    trials = []
    for arm in plan.arms:
        try:
            trials.append(trial(arm))
        except KilnError as error:
            raise KilnError(f"the arm {arm.name}: {error}") from None
    trials = trials or [trial(None)]
    candidates = [each.candidate for each in trials]
    for option, given, used in (
        ("--model", launch.model, [side.launch.model for side in candidates]),
        ("--model-revision", launch.revision, [side.launch.revision for side in candidates]),
        ("--weights", weights and weights.digest, [side.weights for side in candidates]),
    ):
        if given and given not in used and not only:
            raise UsageError(f"no arm would run on {option}, as each names a checkpoint of its own")
    for first, second in combinations(candidates, 2):
        if first.may_equal(second):
            raise KilnError(
                f"the arms {first.arm} and {second.arm} have the same image, settings and weights"
            )
    neutral = plan.accuracy.neutral_patches
    for patch in set(neutral).difference(*(side.patches for side in (baseline, *candidates))):
        say(f"warning: accuracy.neutral_patches names {patch}, which is a patch of neither side")
    reasons = [reason for side in candidates for reason in numeric_differences(baseline, side, neutral)]
    return Job(
        ledger=ledger,
        channel=name,
        plan=plan,
        gates=gates,
        inputs=inputs.read(plan, gates, reasons, shell.folder, name),
        launcher=_launcher(plan, shell, baseline, candidates, channel),
        trials=trials,
        root=root or default_root(ledger),
        releases=len(channel.releases),
        weights=listings,
        deploy_lock=_deploy_lock(plan, channel),
    )


def _checkpoint(launch: Launch) -> tuple[str | None, str | None]:
    return launch.model, launch.revision


def _chosen(all_arms: list[Arm], only: Sequence[str]) -> list[Arm]:
    names = [arm.name for arm in all_arms]
    for name in only:
        if name not in names:
            raise UsageError(f"the plan has no arm {name}; it has {', '.join(names) or 'no [[arms]]'}")
    return [arm for arm in all_arms if arm.name in (only or names)]


def _fitted(plan: Plan, gates: Sequence[str], baseline: Side, candidate: Side) -> Plan:
    effects = target.of(candidate.record).log | plan.startup.effects
    plan = replace(plan, arms=[], startup=replace(plan.startup, effects=effects))
    return agent_loop.fitted(plan, (baseline, candidate)) if fixed_work.NAME in gates else plan


def _gates(plan: Plan, channel: Channel) -> list[str]:
    demanded = approval.demanded(channel)
    gates = plan.chosen_gates(demanded)
    if not gates:
        raise KilnError(f"{channel.name} demands no gate, and the plan names none; set `gates` in the plan")
    if missing := [gate for gate in demanded if gate not in gates]:
        say(f"this run cannot promote, as {channel.name} also demands {', '.join(missing)}")
    return gates


def _deploy_lock(plan: Plan, channel: Channel) -> lock.Store | None:
    """The lock of the runtime in which this run stops and starts servers, if kiln deploys there."""
    server = plan.server
    if server.runtime in ("docker", "podman"):
        site = Site(format=server.runtime)
    elif server.runtime == "commands" and not server.spare and channel.deployments:
        site = Site(**channel.deployments[-1][1].site)
    else:
        return None
    return node_for(render.service(channel, site=site)).lock_store()


def _launcher(plan: Plan, shell: Shell, baseline: Side, candidates: list[Side], channel: Channel) -> Launcher:
    if plan.server.runtime in ("docker", "podman"):
        return Container(plan, shell, baseline, candidates, render.service(channel))
    return (Commands if plan.server.runtime == "commands" else Running)(plan, shell, baseline, candidates)
