"""Tiny images with the shape of a real build, and ways to damage them."""

import gzip
import hashlib
import io
import json
import tarfile

import zstandard

from kiln.build import gpucode
from tests.support.gpucode import library

SITE = "/usr/lib/python3.12/site-packages"
DENSE = f"{SITE}/vllm/_C.abi3.so"
MOE = f"{SITE}/kiln_kernels/_marlin_moe.so"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def tar(members):
    """Members are {path: bytes}. A str makes a symbolic link to it."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in members.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def put(folder, media_type, data):
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    (folder / "blobs/sha256" / sha256(data)).write_bytes(data)
    return {"mediaType": media_type, "digest": f"sha256:{sha256(data)}", "size": len(data)}


def put_image(folder, tars, compression="zstd", architecture="amd64", labels=None):
    """The descriptors of a new manifest and of its layers."""
    compress = {"zstd": zstandard.compress, "gzip": lambda data: gzip.compress(data, mtime=0)}[compression]
    layers = [put(folder, f"application/vnd.oci.image.layer.v1.tar+{compression}", compress(t)) for t in tars]
    cache = f"/cache/{sha256(b''.join(tars))[:16]}"
    env = ["PATH=/usr/bin", f"HOME={cache}/home", f"TRITON_CACHE_DIR={cache}/triton"]
    settings = {
        "os": "linux",
        "architecture": architecture,
        "config": {"Entrypoint": ["vllm", "serve"], "Env": env, **({"Labels": labels} if labels else {})},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256(t)}" for t in tars]},
    }
    config = put(folder, "application/vnd.oci.image.config.v1+json", json.dumps(settings).encode())
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}
    return put(folder, MANIFEST, json.dumps(manifest).encode()), layers


def put_index(folder, top):
    (folder / "oci-layout").write_text('{"imageLayoutVersion":"1.0.0"}')
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [top]}))


def make_layout(
    folder, arm="default", *, moe=b"moe code", on_top=None, compression="zstd", labels=None, **recorded
):
    """Write a layout as `kiln build` would, and return its folder. Each arm has its own digest.

    `on_top` is one more layer, whose files the record does not know. Other keywords replace the record's.
    """
    libraries = {
        DENSE: library({"marlin_dense": b"dense", "norm": b"norm"}),
        MOE: library({"marlin_moe": moe}),
    }
    contents = {
        "system": {"/usr/bin/sh": hashlib.shake_128(b"system").digest(200_000)},
        "vllm": {DENSE: libraries[DENSE], f"{SITE}/vllm/__init__.py": b""},
        "kernels": {MOE: libraries[MOE]},
        "patches": {f"{SITE}/vllm/arm.py": arm.encode()},
        **({"extra": on_top} if on_top else {}),
    }
    top, layers = put_image(
        folder, [tar(members) for members in contents.values()], compression, labels=labels
    )
    put_index(folder, top)
    kernels = gpucode.inventory({path: gpucode.scan(io.BytesIO(data)) for path, data in libraries.items()})
    record = {
        "schema": 1,
        "digest": top["digest"],
        "arm": arm,
        "versions": {"vllm": "0.35.0", "torch": "2.14.0"},
        "compiler_flags": {"nvcc": ["-O3"]},
        "patches": [{"name": "ceiling", "sha256": sha256(b"ceiling")}],
        "serve": {
            "args": ["--tensor-parallel-size", "4", "--async-scheduling"],
            "env": {"BACKEND": "trtllm"},
        },
        "packages": [{"name": "torch", "version": "2.14.0", "kind": "pypi"}],
        "layers": [
            {"name": name, "digest": layer["digest"], "size": layer["size"]}
            for name, layer in zip(contents, layers, strict=True)
        ],
        **gpucode.summary(kernels),
        **recorded,
    }
    beside = {
        "record.json": record,
        "kernels.json": kernels,
        "sbom.spdx.json": {"spdxVersion": "SPDX-2.3", "name": arm},
        "provenance.json": {"subject": [{"name": top["digest"]}]},
    }
    for name, document in beside.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def make_foreign_layout(folder, platforms=None):
    """An image that kiln did not build. With `platforms`, an index of one image for each."""
    children = []
    for name in platforms or ["amd64"]:
        child, _ = put_image(folder, [tar({"/by-hand": name.encode()})], "gzip", name)
        children.append({**child, "platform": {"os": "linux", "architecture": name}})
    kind = "application/vnd.oci.image.index.v1+json"
    index = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": children}).encode()
    put_index(folder, put(folder, kind, index) if platforms else children[0])
    return folder


def digest(folder):
    return json.loads((folder / "index.json").read_bytes())["manifests"][0]["digest"]


def record(folder):
    return json.loads((folder / "record.json").read_bytes())


def edit_record(folder, **changes):
    (folder / "record.json").write_text(json.dumps(record(folder) | changes))


def layer(folder, name):
    return next(item["digest"] for item in record(folder)["layers"] if item["name"] == name)


def blob(folder, digest):
    return folder / "blobs" / digest.replace(":", "/")


def flip(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    path.write_bytes(data)
