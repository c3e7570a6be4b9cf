"""An upgrade's steps, in order. Each can be run again, and one that stops says what to mend."""

from pathlib import Path

from packaging.version import Version

from kiln.build import flake, patches, places
from kiln.build.locking import move
from kiln.build.locking.project import Project
from kiln.build.locking.relock import Order
from kiln.build.patching import edit, report
from kiln.build.pins.pypi import redacted
from kiln.build.setup import pinned
from kiln.build.upgrading import kernels
from kiln.build.upgrading.journal import Journal, Progress
from kiln.errors import KilnError
from kiln.system.progress import say

_GO_ON = "Then run `./kiln upgrade` again, or go back with `./kiln upgrade --undo`."


def _move_pins(journal: Journal, order: Order) -> Progress:
    project, last = Project(journal.root, places.locks()), journal.read()
    unfinished, before = last if last and not last.finished else None, journal.before / "nix/locks"
    if order.vllm is None and unfinished:
        # git may have put the old pins back since.
        if unfinished.locked and unfinished.pins == move.changes(Project(journal.root, before), project):
            return unfinished
        asked, source = unfinished.asked, Path(unfinished.source) if unfinished.source else None
    else:
        asked, source = order.vllm or pinned.indexes().newest("vllm"), order.source
    old = project.wanted()["vllm"]
    if order.vllm is None and not unfinished and Version(asked) < Version(old):
        raise KilnError(f"the pinned vLLM {old} is ahead of the newest release; to go back, name {asked}")
    if last and last.finished and (asked, source) == (old, None) and kernels.is_current():
        return last
    progress = unfinished or Progress(old, asked, None)
    progress.asked, progress.source = redacted(asked), str(source.absolute()) if source else None
    say(f"moving the pins from vLLM {old} to {progress.asked}")
    with move.moved(project, Order(vllm=asked, source=source, ignore_as_of=order.ignore_as_of)) as fresh:
        progress.locked = False
        if move.changes(project, fresh):
            progress.kernels = None
        elif not unfinished and kernels.is_current():
            progress.kernels = {"added": [], "dropped": []}
        # The copy of the old files is whole before the new locks replace them.
        (journal.write if unfinished else journal.begin)(progress)
    progress.pins = move.changes(Project(journal.root, before), project)
    progress.locked = True
    journal.write(progress)
    return progress


def _refresh_patches() -> None:
    with flake.opened() as source:
        targets = source.targets()
    series = {f"{target} {arm}": own for target in targets for arm, own in patches.series(target).items()}
    wheels = patches.pinned(places.locks())
    if renumbered := report.refresh(series, wheels):
        say(f"renumbered {len(renumbered)} patches")
    if broken := [verdict for verdict in report.report(series, wheels) if not verdict.builds]:
        raise KilnError(f"these patches do not fit the new vLLM:\n{report.as_text(broken)}\n{_GO_ON}")


def _check_signatures() -> None:
    """Every image checks its own as it is built, but that would be after the GPU code."""
    say("checking the names that kiln takes from vLLM")
    with flake.opened() as source:
        reports = source.of_each_arm("arm.runtime.report.drvPath")
        try:
            # Nix stops at the first failure, and an arm with few features would name only those.
            source.realise([reports["default"]])
            source.realise(sorted(set(reports.values())))
        except KilnError as error:
            raise KilnError(f"{error}\n{_GO_ON}") from None


def upgrade(journal: Journal, order: Order, link: Path) -> tuple[Progress, Path]:
    """Returns what was done, and the layout of the default arm."""
    edit.require_saved(journal.root)
    progress = _move_pins(journal, order)
    _refresh_patches()
    _check_signatures()
    if progress.kernels is None:
        progress.kernels = kernels.relist()
        journal.write(progress)
    with flake.opened() as source:
        (layout,) = source.realise([source.derivation("default")], link)
    progress.finished = progress.finished or journal.stamp()
    journal.write(progress)
    return progress, layout


def left_for_a_gpu(progress: Progress) -> dict[str, str]:
    """What no step has shown, and the command that shows it."""
    run = "docker run --rm --gpus all --shm-size 16g -e KILN_STRICT_KERNELS=1 IMAGE"
    added = sorted({label.rpartition("-")[0] for label in (progress.kernels or {}).get("added", [])})
    stack = [
        str(pin["name"])
        for pin in progress.pins
        if str(pin["name"]).startswith(("torch", "nvidia-", "flashinfer"))
    ]
    left = {f"the site's driver runs the new {', '.join(stack)}": f"{run} kiln-doctor"} if stack else {}
    new = f", with the new variants of {', '.join(added)}" if added else ""
    return left | {
        f"the server's numbers are right, and it compiles nothing{new}": f"{run} kiln-selftest",
        "kiln's kernels agree with upstream's": "pytest tests/gpu, in the image (docs/develop/testing.md)",
        "accuracy and speed hold on the real weights": "kiln gate CHANNEL IMAGE",
    }
