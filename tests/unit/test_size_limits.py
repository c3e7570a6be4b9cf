"""Small files that stand for a great deal are refused, within a cap on memory."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import zstandard

from tests.support import oci
from tests.support.commands import refused

LEDGER = Path(__file__).parents[1] / "samples/ledger-1.jsonl"
# It lowers the limit on members, since reading half a million takes a while.
CAPPED = """
import resource, sys
from kiln.cli import main
from kiln.release.oci import layers
layers.MOST_MEMBERS = 150_000
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]) * 2**20,) * 2)
sys.exit(main(sys.argv[2:]))
"""


def capped(megabytes, *words):
    command = [sys.executable, "-c", CAPPED, str(megabytes), *map(str, words)]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    "words",
    [
        "status prod --ledger HUGE",
        "gate prod IMAGE --plan HUGE",
        "render prod --format kubernetes --patch HUGE",
        "policy prod --signer HUGE",
        "gate prod IMAGE --plan /dev/zero",
    ],
)
def test_a_file_of_three_gigabytes(tmp_path, monkeypatch, words):
    monkeypatch.setenv("KILN_LEDGER", str(shutil.copy(LEDGER, tmp_path)))
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(3 * 10**9)
    words = words.replace("HUGE", file.name).replace("IMAGE", f"127.0.0.1:9/glm@sha256:{'0' * 64}")
    assert "is past the limit of" in capped(200, *words.split())


def with_layer(folder, chunks):
    """A layout whose top layer is these bytes, which are never held together."""
    layout = oci.make_layout(folder)
    packer = zstandard.ZstdCompressor().compressobj()
    packed = b"".join(map(packer.compress, chunks)) + packer.flush()
    manifest = json.loads(oci.blob(layout, oci.digest(layout)).read_bytes())
    manifest["layers"].append(layer := oci.put(layout, manifest["layers"][0]["mediaType"], packed))
    oci.put_index(layout, top := oci.put(layout, oci.MANIFEST, json.dumps(manifest).encode()))
    oci.edit_record(
        layout, digest=top["digest"], layers=[*oci.record(layout)["layers"], {"name": "top", **layer}]
    )
    return layout


def test_a_layer_of_three_million_members(tmp_path):
    layout = with_layer(tmp_path, [tarfile.TarInfo("a" * 99).tobuf() * 1000] * 3000)
    assert "past the limit of 150,000 members" in capped(120, "verify", layout)


@pytest.mark.parametrize("length", [10_000, 10_000_000])
def test_a_layer_with_an_endless_name(tmp_path, length):
    layout = with_layer(tmp_path, [tarfile.TarInfo("a" * length).tobuf(tarfile.PAX_FORMAT)] * 3)
    assert "cannot be unpacked" in refused("verify", layout)


def test_a_layer_of_headers_that_never_reach_a_file(tmp_path):
    header = tarfile.TarInfo("a" * 200).tobuf(tarfile.PAX_FORMAT)[: -tarfile.BLOCKSIZE]
    assert "cannot be unpacked" in refused("verify", with_layer(tmp_path, [header] * 5000))


@pytest.mark.parametrize("name", ["record.json", "kernels.json", "sbom.spdx.json", "index.json"])
def test_sixty_megabytes_of_json(tmp_path, name):
    layout = oci.make_layout(tmp_path)
    (layout / name).write_bytes(b'{"a":[' + b"{}," * 20_000_000 + b"{}]}")
    assert f"{name} holds over 1,000,000 values" in capped(400, "verify", layout)
    (layout / name).unlink()


@pytest.mark.parametrize("name", ["sbom.spdx.json", "provenance.json"])
@pytest.mark.parametrize("kept", [0, 20])
def test_a_cut_attachment_does_not_verify(tmp_path, name, kept):
    layout = oci.make_layout(tmp_path)
    os.truncate(layout / name, kept)
    assert f"{name} is not valid JSON" in refused("verify", layout)
