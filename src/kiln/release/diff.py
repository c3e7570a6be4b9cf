"""What differs between two releases."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict

from kiln.formats.flags import parse
from kiln.formats.oci import short
from kiln.formats.record import Csrc, Record
from kiln.formats.schema import Json, decode
from kiln.release import kernels
from kiln.release.oci import attachments
from kiln.release.oci.image import Image
from kiln.release.oci.refs import Pinned

_KEYED_CACHE = re.compile(r"/cache/[0-9a-f]{16}/")


def changes(old: Mapping[str, object], new: Mapping[str, object]) -> Json:
    """Each name whose value differs, with None for a side that lacks it."""
    names = sorted(old.keys() | new.keys())
    return {
        name: {"old": old.get(name), "new": new.get(name)} for name in names if old.get(name) != new.get(name)
    }


def _value(value: object) -> str:
    if isinstance(value, dict) and value.keys() == {"layer", "contents"}:
        return f"{_value(value['contents'])} from the layer {value['layer']}"
    if isinstance(value, str):
        return short(value) if re.fullmatch(r"(sha256:)?[0-9a-f]{64}", value) else value
    return "set" if value is True else json.dumps(value, ensure_ascii=False)


def describe(old: object, new: object) -> str:
    if old is None or new is None:
        return f"added: {_value(new)}" if old is None else f"removed: {_value(old)}"
    return f"{_value(old)} -> {_value(new)}"


def flags(args: list[str]) -> dict[str, object]:
    """What a command line sets, by each flag's long name. A switch is True, and any other value is text."""
    parsed = parse(args)
    values: dict[str, object] = {"(positional)": parsed.model, "--config": parsed.config}
    for name, value in parsed.values.items():
        if isinstance(value, bool):
            values[f"--{name}" if value else f"--no-{name}"] = True
        elif isinstance(value, dict):
            values[f"--{name}"] = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        else:
            values[f"--{name}"] = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return {flag: value for flag, value in values.items() if value is not None}


def compare(old: Image, new: Image) -> Json:
    """Sections that cannot be known, for want of a record or a ledger entry, are None."""
    held = {blob.digest for blob in old.manifest.blobs}
    names = {layer["digest"]: layer["name"] for layer in new.record["layers"]} if new.record else {}
    wanted = {layer.digest: layer for layer in new.manifest.layers if layer.digest not in held}
    fresh = [
        {"name": names.get(digest), "digest": digest, "size": layer.size} for digest, layer in wanted.items()
    ]
    before, after = (_sections(image.record) if image.record else None for image in (old, new))
    report: Json = {"old": old.digest, "new": new.digest}
    for section in _SECTIONS:
        report[section] = changes(before[section], after[section]) if before and after else None
    report["kernels"] = _kernels(old, new)
    report["config"] = changes(_config(old), _config(new))
    report["launch"] = (
        changes(asdict(old.entry.launch), asdict(new.entry.launch))
        if isinstance(old, Pinned) and isinstance(new, Pinned)
        else None
    )
    if old.record and new.record and (order := _reordered(old.record, new.record)):
        report["patches"]["(order)"] = order
    report["pull"] = {
        "bytes": sum(layer.size for layer in wanted.values()),
        "total_bytes": sum(layer.size for layer in set(new.manifest.layers)),
        "layers": fresh,
        **_stacked(old, new),
    }
    return report


_SECTIONS = (
    "identity",
    "versions",
    "packages",
    "patches",
    "compiler_flags",
    "serve_args",
    "serve_env",
    "gpu_libraries",
    "csrc",
    "overwrites",
)


def _sections(record: Record) -> Json:
    csrc = record.get("csrc", Csrc(units={}, operators=[], skipped=[]))
    return {
        "identity": {"arm": record["arm"], "marlin": record["marlin"]["sha256"]},
        "versions": record["versions"],
        "packages": {f"{item['kind']}:{item['name']}": item["version"] for item in record["packages"]},
        "patches": {patch["name"]: patch["sha256"] for patch in record["patches"]},
        "compiler_flags": record["compiler_flags"],
        "serve_args": flags(record["serve"]["args"]),
        "serve_env": record["serve"]["env"],
        "gpu_libraries": {library["path"]: library["sha256"] for library in record["gpu_code"]["libraries"]},
        "csrc": dict.fromkeys(csrc["units"], "compiled")
        | dict.fromkeys(csrc["operators"], "bound anew")
        | dict.fromkeys(csrc["skipped"], "skipped"),
        "overwrites": record.get("overwrites", {}),
    }


def _reordered(old: Record, new: Record) -> Json | None:
    was, now = ([patch["name"] for patch in record["patches"]] for record in (old, new))
    was, now = [name for name in was if name in now], [name for name in now if name in was]
    return {"old": was, "new": now} if was != now else None


def _stacked(old: Image, new: Image) -> Json:
    """Docker's classic store reuses a layer only if all the layers below it are the same too."""
    was, now = ([layer.digest for layer in image.manifest.layers] for image in (old, new))
    shared = next((n for n, digest in enumerate(now) if was[n : n + 1] != [digest]), len(now))
    return {"bytes_without_blob_reuse": sum(layer.size for layer in new.manifest.layers[shared:])}


def _kernels(old: Image, new: Image) -> Json | None:
    before, after = (image.attachments.get(attachments.KERNELS) for image in (old, new))
    if before is None or after is None:
        return None
    if before.digest == after.digest:
        return {}
    if not (old.store.can_read(before.digest) and new.store.can_read(after.digest)):
        return None
    return kernels.changed(
        decode(old.store.document(before), f"{old.name}: {attachments.KERNELS}"),
        decode(new.store.document(after), f"{new.name}: {attachments.KERNELS}"),
    )


def _config(image: Image) -> Json:
    config = image.config
    flat = {key: value for key, value in config.items() if key not in ("Env", "Labels")}
    env, labels = config.get("Env"), config.get("Labels")
    for setting in env if isinstance(env, list) else []:
        name, _, value = str(setting).partition("=")
        # Some twenty variables hold the image's cache key. One line says that it changed.
        if keyed := _KEYED_CACHE.match(value):
            flat["Cache folder"], value = keyed[0], value.replace(keyed[0], "/cache/KEY/", 1)
        flat[f"Env {name}"] = value
    return flat | {
        f"Label {name}": value for name, value in (labels if isinstance(labels, dict) else {}).items()
    }
