"""What somebody who pins a release may not have meant. None of it is a reason to refuse."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from kiln.deploy.render import spec
from kiln.formats import schema
from kiln.formats.flag_names import NAMES
from kiln.formats.launch import Launch
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry

_COMMIT = re.compile(r"(sha256:)?[0-9a-f]{7,64}")


def on_pin(entry: Entry, channel: Channel, path: Path) -> list[str]:
    return [
        *_on_the_move(entry, channel, path),
        *(f"warning: {each}" for each in _on_arguments(entry, channel)),
    ]


def _on_the_move(entry: Entry, channel: Channel, path: Path) -> list[str]:
    before, revision = channel.current, entry.launch.revision
    dropped = _dropped(before.launch, entry.launch) if before else []
    remarks = {
        f"The release before had {', '.join(dropped)}, which this one does not.": dropped,
        "The release before had --weights, and this one has none, so no deploy will check them.": (
            before and before.weights and not entry.weights
        ),
        f"warning: the revision {revision} is not a commit's hash, so it can move to other weights"
        + ("" if entry.weights else "; name a commit, or pin the files with --weights"): (
            revision and not _COMMIT.fullmatch(revision)
        ),
        f"{channel.name} is a new channel in {path}": not channel.history,
        f"{channel.name} demands gates, which only `kiln promote` checks. This pin is marked ungated.": (
            channel.policy.gates and not entry.evidence
        ),
    }
    return [remark for remark, applies in remarks.items() if applies]


def _dropped(before: Launch, after: Launch) -> list[str]:
    flags = [f"--{name}" for name in before.serve_flags().values if name not in after.serve_flags().values]
    return flags + [name for name in before.env if name not in after.env]


def _on_arguments(entry: Entry, channel: Channel) -> Iterator[str]:
    """Each would otherwise show only after the old server has been stopped, or not at all."""
    given = entry.launch.serve_flags()
    if entry.record:  # another image need not be vLLM
        yield from (f"vLLM may refuse --serve-args: {problem}" for problem in given.problems)
        for name in given.values:
            if name not in NAMES and (
                guess := schema.suggestion(f"--{name}", (f"--{each}" for each in NAMES))
            ):
                yield f"kiln does not know the flag --{name}; {guess}"
    if (host := given.get("host")) in ("localhost", "127.0.0.1", "::1") and not channel.site.on_host_network:
        yield (
            f"with --host {host}, no client outside the container's own network reaches the server; "
            "`kiln site --bind` sets the address"
        )
    if given.config:
        yield (
            f"kiln cannot read {given.config}. If that sets the port, TLS, the parallel sizes or "
            "--shutdown-timeout, repeat them in --serve-args"
        )
    if given.model and not PurePosixPath(given.model).is_relative_to(spec.MODEL):
        yield f"--serve-args names the model {given.model}, but kiln mounts and checks only {spec.MODEL}"
