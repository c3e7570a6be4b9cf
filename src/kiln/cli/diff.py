"""Say what differs between two releases, and how much a node must pull to get from one to the other."""

import argparse
from collections import Counter

from kiln.cli import _options, _scanning
from kiln.formats.oci import short
from kiln.formats.schema import Json
from kiln.release.diff import compare, describe
from kiln.release.kernels import readable
from kiln.release.oci import refs
from kiln.system import text

GROUP = "release"

_TITLES = {
    "identity": "Arm and Marlin hash",
    "launch": "Model and site settings",
    "versions": "Versions",
    "packages": "Packages",
    "patches": "Patches",
    "compiler_flags": "Compiler flags",
    "serve_args": "Serve arguments",
    "serve_env": "Serve environment",
    "config": "Image configuration",
    "gpu_libraries": "GPU libraries",
}
# Few images have these, so they go unmentioned unless they differ.
_RARE_TITLES = {
    "csrc": "Sources and operators of csrc/",
    "overwrites": "Files that an extra layer overwrites",
}
_KERNELS_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help=_options.REF)
    parser.add_argument("new", metavar="NEW", help="likewise")
    _scanning.add_database(parser)
    _scanning.add_key(parser)
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    old, new = (
        refs.resolve(ref, ledger=args.ledger, plain_http=args.plain_http) for ref in (args.old, args.new)
    )
    report = compare(old, new)
    found = _scanning.changes(args, old, new)
    if args.json:
        listed = {kind: [each.to_json() for each in group] for kind, group in (found or {}).items()}
        _options.print_json(report | {"findings": listed or None})
        return 0
    text.table(
        [("old", old.digest), ("new", "the same image" if new.digest == old.digest else new.digest)],
        indent="",
    )
    for section, title in (_TITLES | _RARE_TITLES).items():
        if report[section]:
            print(f"\n{title}")
            text.table((name, describe(**change)) for name, change in report[section].items())
    _show_kernels(report["kernels"])
    if found:
        _scanning.show_changes(found)
    if same := [title.lower() for section, title in _TITLES.items() if report[section] == {}]:
        lead = "Apart from those files, the same" if report["overwrites"] else "Unchanged"
        print(f"\n{lead}: {', '.join(same).replace('marlin', 'Marlin').replace('gpu', 'GPU')}")
    for image in (old, new):
        if image.record is None:
            print(f"\n{text.printable(image.name)} has no record, so its contents are not compared.")
    _show_pull(report["pull"])
    return 0


def _show_kernels(libraries: Json | None) -> None:
    print("\nGPU kernels" + (": not compared" if libraries is None else "" if libraries else ": unchanged"))
    for path, changes in (libraries or {}).items():
        counts = ", ".join(f"{len(names)} {kind}" for kind, names in changes.items() if names)
        print(f"  {text.printable(path)}: {counts}")
        groups = Counter((kind, readable(name)) for kind, names in changes.items() for name in names)
        rows = [
            (kind, name if count == 1 else f"{name} ({count} variants)")
            for (kind, name), count in groups.items()
        ]
        more = [("...", "--json lists them all")] if len(rows) > _KERNELS_SHOWN else []
        text.table([*rows[:_KERNELS_SHOWN], *more], indent="    ")


def _show_pull(pull: Json) -> None:
    print(f"\nA node with the old image pulls {text.size(pull['bytes'])} of {text.size(pull['total_bytes'])}")
    text.table(
        (layer["name"] or short(layer["digest"]), text.size(layer["size"])) for layer in pull["layers"]
    )
    if (most := pull["bytes_without_blob_reuse"]) > pull["bytes"]:
        print(f"or {text.size(most)} if its runtime reuses a layer only when all below it are the same too")
