"""Where the gates meet the ledger: gating a candidate for a channel, and promoting it on the evidence."""

import contextlib
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

from kiln.deploy import render
from kiln.deploy.pinning import pinning
from kiln.errors import KilnError
from kiln.formats import target
from kiln.formats.launch import Launch
from kiln.gate.evidence import RUN, Evidence
from kiln.gate.gates import fixed_work
from kiln.gate.judge import approval, attempts
from kiln.gate.measure import agents
from kiln.gate.plan import checks, plan_file
from kiln.gate.plan.model import Plan
from kiln.gate.run.guard import say
from kiln.gate.run.launchers.base import Launcher
from kiln.gate.run.launchers.commands import Commands, Running
from kiln.gate.run.launchers.container import Container
from kiln.gate.run.runner import Finish, Job, run_gates
from kiln.gate.run.shell import Shell
from kiln.gate.run.side import BASELINE, CANDIDATE, Side
from kiln.release.ledger import admission, ledger_file
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry
from kiln.release.oci.image import Image
from kiln.release.oci.names import Reference
from kiln.release.signing import signatures
from kiln.release.weights.listing import Listing


def default_root(ledger_path: Path) -> Path:
    return ledger_path.parent / "evidence"


def job(
    ledger_path: Path,
    name: str,
    reference: Reference,
    *,
    plan_path: Path | None,
    root: Path | None,
    launch: Launch,
    plain_http: bool,
    weights: Listing | None = None,
) -> Job:
    """What it takes to measure a candidate against the channel's release. Nothing is started or stopped."""
    book = ledger_file.read(ledger_path)
    plan = plan_file.load(plan_path, "podman" if book.get(name).site.runtime == "podman" else "docker")
    for key in checks.idle_keys(plan.server):
        say(f'warning: server.{key} has no use with runtime = "{plan.server.runtime}"')
    channel = book.channel(name)
    entry = channel.pinned()
    if entry.bundle:
        raise KilnError(
            f"{name} is pinned from a bundle, and the gates need a registry; "
            f"`kiln import {entry.bundle['file']} REPO`, then pin and deploy what that prints"
        )
    pinned_image, image = Image.in_registry(entry.image, plain_http), Image.in_registry(reference, plain_http)
    admission.require_same_record(entry, pinned_image)
    if channel.policy.signer:  # what may not be pinned may not run on the channel's machine either
        signatures.require_signature(image, channel.policy.signer)
    baseline = Side(BASELINE, str(pinned_image.reference), pinned_image.record, entry.launch, entry.weights)
    own, pinned_weights = pinning.inherit(launch, entry), channel.listing(entry)
    if (own.model, own.revision) == (entry.launch.model, entry.launch.revision):
        weights = weights or pinned_weights
    candidate = Side(CANDIDATE, str(image.reference), image.record, own, weights.digest if weights else None)
    listings = {each.digest: each for each in (weights, pinned_weights) if each}
    candidate.launch.refuse_secrets()  # or `promote` would be the first to, after all the time down
    candidate.site_flags.checked()
    if (entry.launch.args or entry.launch.env) and not (launch.args or launch.env):
        say("the pinned release has --serve-args or --env, of which the candidate keeps only clients' flags")
    gates = _gates(plan, channel)
    effects = target.of(image.record).log | plan.startup.effects
    plan = replace(plan, startup=replace(plan.startup, effects=effects))
    if fixed_work.NAME in gates:
        plan = agents.fitted(plan, (baseline, candidate))
    shell = Shell(plan_path.absolute().parent if plan_path else Path.cwd())
    launcher, home = _launcher(plan, shell, baseline, candidate, channel), default_root(ledger_path)
    return Job(name, plan, gates, launcher, root or home, home, len(channel.releases), listings)


def gate(ledger_path: Path, job: Job, *, reason: str, by: str | None) -> Finish:
    """Run the job, and note the evidence's digest in the ledger."""
    baseline, candidate = job.launcher.baseline, job.launcher.candidate

    def pinned_now() -> Side:
        """Someone may have rolled back while the gates ran."""
        with contextlib.suppress(KilnError, OSError):
            current = ledger_file.read(ledger_path).channel(job.channel).pinned()
            if (current.image.digest, current.launch) != (baseline.digest, baseline.launch):
                return Side(BASELINE, str(current.image), {} if current.record else None, current.launch)
        return baseline

    notebook = attempts.Notebook(ledger_path, job.channel, baseline.digest, reason, by)
    return run_gates(job, pinned=pinned_now, announce=partial(notebook.note, candidate))


def _gates(plan: Plan, channel: Channel) -> list[str]:
    demanded = approval.demanded(channel)
    gates = plan.chosen_gates(demanded)
    if not gates:
        raise KilnError(f"{channel.name} demands no gate, and the plan names none; set `gates` in the plan")
    if missing := [gate for gate in demanded if gate not in gates]:
        say(f"this run cannot promote, as {channel.name} also demands {', '.join(missing)}")
    return gates


def _launcher(plan: Plan, shell: Shell, baseline: Side, candidate: Side, channel: Channel) -> Launcher:
    if plan.server.runtime in ("docker", "podman"):
        return Container(plan, shell, baseline, candidate, render.service(channel))
    return (Commands if plan.server.runtime == "commands" else Running)(plan, shell, baseline, candidate)


def promote(
    ledger_path: Path,
    name: str,
    reference: Reference,
    *,
    wanted: attempts.Wanted,
    folder: Path,
    plain_http: bool,
    reason: str,
    by: str | None,
) -> Entry:
    """Pin the candidate as it was measured. `folder` is one run's evidence, or holds many runs'."""
    channel = ledger_file.read(ledger_path).channel(name)
    digest = reference.digest or Image.in_registry(reference, plain_http).digest
    wanted = replace(wanted, digest=digest)
    evidence = Evidence(folder) if Evidence(folder).has(RUN) else attempts.latest(folder, channel, wanted)
    evidence.verify()
    with evidence.reading():
        launch, weights = evidence.candidate.launch, evidence.weights
    if not wanted.fits(digest, launch, evidence.candidate.weights):
        raise KilnError(
            f"the evidence in {evidence.path} is for other settings: {shlex.join(launch.as_options())}"
        )
    return pinning.pin(
        ledger_path,
        name,
        reference,
        reason=reason,
        by=by,
        launch=launch,
        weights=weights,
        plain_http=plain_http,
        # Called under the ledger's lock, so the baseline cannot move between this check and the pin.
        approve=lambda locked, image: approval.approve(
            evidence, locked, image.digest, [default_root(ledger_path)]
        ),
    )
