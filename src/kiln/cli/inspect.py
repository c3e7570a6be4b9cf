"""Show what is in an image: its source commit, versions, patches, flags, profile and Marlin hash."""

import argparse
import sys

from kiln.cli import _options
from kiln.cli._show import release_rows
from kiln.errors import KilnError
from kiln.formats import flags, target
from kiln.formats.oci import short
from kiln.formats.record import Record
from kiln.release.oci import attachments, refs
from kiln.release.oci.image import Image
from kiln.system.text import size, table

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help=_options.REF)
    parser.add_argument(
        "--file", choices=list(attachments.MEDIA_TYPES), help="print this attached file as it is"
    )
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    image = refs.resolve(args.ref, ledger=args.ledger, plain_http=args.plain_http)
    record = image.record
    if args.file:
        data = image.attachment(args.file)
        if data is None:
            raise KilnError(f"{image.name} has no {args.file}")
        sys.stdout.buffer.write(data)
    elif args.json:
        layers = [{"digest": layer.digest, "size": layer.size} for layer in image.manifest.layers]
        _options.print_json(record or {"digest": image.digest, "record": None, "layers": layers})
    else:
        _show(image, record)
    return 0


def _show(image: Image, record: Record | None) -> None:
    layers = image.manifest.layers
    summary = [
        ("digest", image.digest),
        ("arm", record["arm"]) if record else ("record", "no record: kiln cannot say what is in this image"),
        ("target", target.of(record).name if record else None),
        *_source_rows(image),
        ("size", f"{size(sum(layer.size for layer in layers))} compressed, in {len(layers)} layers"),
        ("attached", ", ".join(image.attachments) or None),
        ("signatures", f"{len(image.signatures.layers)}, not checked here" if image.signatures else None),
    ]
    table(summary, indent="")
    sections = _sections(record) if record else {"Configuration": list(image.config.items())}
    if isinstance(image, refs.Pinned):
        sections[f"Channel {image.entry.channel}"] = release_rows(image.entry)
    for title, rows in sections.items():
        print(f"\n{title}")
        table(rows or [("none", "")])


def _commit(state: object) -> str:
    if not isinstance(state, dict) or not state.get("revision"):
        return "an unknown commit"
    return f"{state['revision']}{', with changes that were not committed' if state.get('dirty') else ''}"


def _source_rows(image: Image) -> list[tuple[str, object]]:
    """The commits are in the provenance, since the same image can come from many."""
    if (data := image.attachment(attachments.PROVENANCE)) is None:
        return []
    own = (source := attachments.source(data, image.name)).get("flake")
    return [("source", f"kiln at {_commit(source)}"), ("", f"your flake at {_commit(own)}" if own else None)]


def _sections(record: Record) -> dict[str, list[tuple[str, object]]]:
    marlin, gpu_code = record["marlin"], record["gpu_code"]
    kinds = [package["kind"] for package in record["packages"]]
    driver = gpu_code.get("oldest_driver")
    return {
        "Versions": list(record["versions"].items()),
        "Packages": [(kind, kinds.count(kind)) for kind in sorted(set(kinds))],
        "Patches": [(patch["name"], short(patch["sha256"])) for patch in record["patches"]],
        "Compiler flags": [(tool, " ".join(words)) for tool, words in record["compiler_flags"].items()],
        "GPU code": [
            ("Marlin hash", marlin["sha256"]),
            ("Marlin kernels", f"{marlin.get('kernels')} for {marlin.get('arch')}"),
            *(("Marlin library", library["path"]) for library in marlin["libraries"]),
            *(("not precompiled", name) for name in record.get("not_precompiled", [])),
            ("oldest driver", driver.get("version") if isinstance(driver, dict) else None),
        ],
        "Serve arguments": [
            (setting.words[0], " ".join(setting.words[1:]))
            for setting in flags.parse(record["serve"]["args"]).settings
        ],
        "Serve environment": list(record["serve"]["env"].items()),
        "Layers": [
            (layer["name"], f"{short(layer['digest'])}  {size(layer['size']):>9}")
            for layer in record["layers"]
        ],
    }
