"""Import or export a fork, and check, edit and renumber the patches against the pinned packages.

    kiln patch import NAME   turn a fork's commits into patches and an arm
    kiln patch export NAME   write an arm's patches as commits for `git am`
    kiln patch status        does each patch apply?
    kiln patch edit NAME     unpack vLLM, patched up to NAME, into .edit/NAME
    kiln patch save NAME     write that tree back to its patch
    kiln patch refresh       renumber the patches whose lines have moved

A NAME that no overlay lists starts a new patch, at the end of control's series.
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from kiln.build import patches, places
from kiln.build.patching import arm, commits, edit, exporting, report
from kiln.build.patching.importing import Imported, Importer
from kiln.cli import _options
from kiln.errors import KilnError, UsageError
from kiln.formats.schema import suggestion
from kiln.formats.target import DEFAULT
from kiln.system.text import printable

GROUP = "build"

_PATHS_SHOWN = 6


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    importing = actions.add_parser("import", help="turn a fork's commits into patches and an arm")
    importing.add_argument("name", metavar="NAME", help="the arm to write")
    importing.add_argument(
        "files", metavar="FILE", nargs="*", type=Path, help="a diff, or git format-patch's output"
    )
    importing.add_argument(
        "--git", nargs=2, metavar=("DIR", "BASE..HEAD"), help="take a repository's commits"
    )
    importing.add_argument(
        "--exclude", metavar="PATH", action="append", default=[], help="leave out a file, folder or pattern"
    )
    importing.add_argument(
        "--without",
        metavar="PATCH",
        action="append",
        default=[],
        help="leave one of kiln's patches out of the arm",
    )
    importing.add_argument(
        "--from", dest="base", metavar="ARM", help="the arm to start from (default: control, or as before)"
    )
    importing.add_argument("--replace", action="store_true", help="import an arm again")
    _options.add_json(importing)
    export = actions.add_parser("export", help="write an arm's patches as commits for `git am`")
    export.add_argument("arm", metavar="NAME", help="the arm")
    export.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="default: NAME-patches")
    _options.add_json(export)
    status = actions.add_parser("status", help="say whether each patch applies")
    status.add_argument("--wheel", type=Path, help="try this vLLM wheel and not the pinned one")
    _options.add_json(status)
    editing = actions.add_parser("edit", help="unpack a tree to edit a patch in")
    editing.add_argument("name", metavar="NAME")
    editing.add_argument(
        "--with",
        dest="extra",
        metavar="PACKAGE",
        action="append",
        default=[],
        help="unpack csrc or another package too",
    )
    actions.add_parser("save", help="write the tree back to its patch").add_argument("name", metavar="NAME")
    actions.add_parser("refresh", help="renumber the patches whose lines have moved")
    for action in actions.choices.values():
        action.add_argument(
            "--target", default=DEFAULT, metavar="NAME", help="whose series (default: %(default)s)"
        )


def run(args: argparse.Namespace) -> int:
    if args.action not in ("status", "export") and not places.is_checkout():
        raise KilnError("the patches of an installed kiln cannot be changed; run ./kiln patch in a checkout")
    actions = {
        "import": _import,
        "export": _export,
        "status": _status,
        "edit": _edit,
        "save": _save,
        "refresh": _refresh,
    }
    return actions[args.action](args, patches.series(args.target))


def _status(args: argparse.Namespace, series: report.Series) -> int:
    verdicts = report.report(series, patches.pinned(places.locks(), args.wheel))
    _options.print_result(args, {"patches": list(map(asdict, verdicts))}, report.as_text(verdicts))
    return 0 if all(verdict.builds for verdict in verdicts) else 1


def _edit(args: argparse.Namespace, series: report.Series) -> int:
    patch = _patch_file(args.name, series)
    tree, earlier = places.flake() / edit.TREES / patch.stem, edit.patches_before(patch, series)
    if conflicts := edit.open_tree(tree, patches.pinned(places.locks()), earlier, patch, args.extra):
        print(f"Make these changes of {patch.name} by hand:", *conflicts, sep="\n    ")
        print(f"{tree / edit.REJECTS} has the patch. Delete that file when you have made them all.")
    save = f"kiln patch save {patch.stem}{_same_target(args)}"
    print(f"Edit {tree / 'vllm'} and {edit.HEADER} beside it, then: {save}")
    return 0


def _save(args: argparse.Namespace, series: report.Series) -> int:
    patch = _patch_file(args.name, series)
    tree = places.flake() / edit.TREES / patch.stem
    edit.save_tree(tree, patches.pinned(places.locks()), edit.patches_before(patch, series), patch)
    print(f"wrote {patch}; delete {tree} when you have finished")
    if not any(patch in paths for paths in series.values()):
        print("To use it, `git add` it and list it in an overlay.")
    return _refresh(args, series)


def _refresh(_: argparse.Namespace, series: report.Series) -> int:
    pinned = patches.pinned(places.locks())
    for path in report.refresh(series, pinned):
        print(f"renumbered {path.name}")
    if broken := [verdict for verdict in report.report(series, pinned) if not verdict.builds]:
        print(report.as_text(broken))
    return 1 if broken else 0


def _export(args: argparse.Namespace, series: report.Series) -> int:
    if not (own := _patches_of(args.arm, series)):
        raise KilnError(f"the arm {args.arm} has no patches")
    edit.require_saved(places.flake())
    folder = args.output or Path(f"{args.arm}-patches")
    written = exporting.export(own, patches.pinned(places.locks()), folder)
    _options.print_result(args, {"arm": args.arm, "written": list(map(str, written))}, *written)
    return 0


def _import(args: argparse.Namespace, series: report.Series) -> int:
    if not re.fullmatch(r"[A-Za-z0-9]+([_-][A-Za-z0-9]+)*", args.name):
        raise UsageError(f"{args.name!r} is not an arm's name; write one such as my-fork")
    if bool(args.files) == bool(args.git):
        raise UsageError("give either patch files or --git DIR BASE..HEAD")
    root = places.flake()
    overlay = arm.overlay_text(root, args.name, args.replace)
    base = args.base or arm.base_of(overlay)
    start, without = _patches_of(base, series), [_patch_file(each, series) for each in args.without]
    if args.name in arm.lineage(root, base):
        raise UsageError(f"{args.name} cannot start from {base}, which is built on it")
    for patch in set(without) - set(start):
        guess = suggestion(patch.stem, [each.stem for each in start])
        raise UsageError("; ".join(filter(None, [f"{base} has no patch {patch.stem}", guess])))
    earlier = [patch for patch in start if patch not in without]
    # Another target's patches are not in this series, and must not become this arm's to rewrite or delete.
    every = {*root.glob("patches/*"), *chain(*series.values())}
    taken = {patch.name for patch in every - arm.patches_of(root, overlay)}
    importer = Importer(args.name, patches.pinned(places.locks()), earlier, args.exclude, taken)
    imported = importer.add(
        commits.from_git(Path(args.git[0]), args.git[1], importer.can_follow)
        if args.git
        else commits.from_files(args.files)
    )
    written = [
        str(path.relative_to(root)) for path in arm.write(root, args.name, overlay, imported, without, base)
    ]
    result = {
        "arm": args.name,
        "written": written,
        "compiled": sorted(imported.compiled),
        "left_out": {why: sorted(paths) for why, paths in imported.left_out.items()},
    }
    build = f"Next: ./kiln build {args.name}{_same_target(args)}"
    _options.print_result(args, result, *(f"wrote {path}" for path in written), *_groups(imported), build)
    return 0


def _groups(imported: Imported) -> Iterator[str]:
    left_out = {f"Left out ({why})": paths for why, paths in imported.left_out.items()}
    for title, paths in {"To be compiled": imported.compiled, **left_out}.items():
        if paths:
            yield f"{title}:"
            yield from (f"    {printable(path)}" for path in sorted(paths)[:_PATHS_SHOWN])
        if len(paths) > _PATHS_SHOWN:
            yield f"    and {len(paths) - _PATHS_SHOWN} more; --json lists them all"


def _same_target(args: argparse.Namespace) -> str:
    return "" if args.target == DEFAULT else f" --target {args.target}"


def _patches_of(name: str, series: report.Series) -> Sequence[Path]:
    if name not in series:
        raise UsageError(f"there is no arm {name!r}; {suggestion(name, series) or '`kiln arms` lists them'}")
    return series[name]


def _patch_file(text: str, series: report.Series) -> Path:
    """A feature's patch may lie in its own folder."""
    name = text.removeprefix("patches/").removesuffix(".patch")
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise UsageError(f"{text!r} is not a patch's name; write one such as fast-load")
    listed = (path for path in chain(*series.values()) if path.stem == name)
    return next(listed, places.flake() / "patches" / f"{name}.patch")
