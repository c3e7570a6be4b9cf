"""Fetching a pinned file through kiln's own pip, from indexes on disk."""

import hashlib
import os
from dataclasses import replace

import pytest

from kiln.build.pins.lockfile import Pin
from kiln.build.pins.pypi import Indexes
from kiln.build.setup import pinned, venv
from kiln.errors import KilnError

FILE = "tiny-1.0-py3-none-any.whl"
PIN = Pin("wheel", "tiny", "1.0", FILE, hashlib.sha256(b"real").hexdigest(), 4)


def index(folder, data, fragment=""):
    (folder / "tiny").mkdir(parents=True)
    (folder / "tiny" / FILE).write_bytes(data)
    (folder / "tiny/index.html").write_text(f'<a href="{FILE}{fragment}">{FILE}</a>')
    return folder.as_uri()


@pytest.fixture
def pip_settings(monkeypatch, tmp_path):
    indexes = Indexes(venv.python("cli"))
    monkeypatch.setattr(pinned, "indexes", lambda: indexes)
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))

    def use(**settings):
        for name, value in {"config_file": os.devnull, **settings}.items():
            monkeypatch.setenv(f"PIP_{name.upper()}", str(value))

    yield use
    indexes.close()


def test_constraints_find_links_and_other_indexes_change_nothing(tmp_path, pip_settings):
    (tmp_path / "constraints.txt").write_text("tiny==9\n")
    pip_settings(
        index_url=index(tmp_path / "other", b"fake"),
        extra_index_url=index(tmp_path / "real", b"real", f"#sha256={PIN.sha256}"),
        find_links=tmp_path / "other/tiny",
        constraint=tmp_path / "constraints.txt",
    )
    assert pinned.fetch(PIN, tmp_path).read_bytes() == b"real"


def test_a_wrong_hash_is_named_and_leaves_no_file(tmp_path, pip_settings):
    pip_settings(index_url=index(tmp_path / "index", b"fake"))
    with pytest.raises(KilnError, match=f"{FILE} has the wrong hash.*{PIN.sha256}"):
        pinned.fetch(PIN, tmp_path)
    assert not (tmp_path / FILE).exists()


def test_a_local_file_is_found_in_the_project_by_its_hash(tmp_path, pip_settings):
    pin = replace(PIN, local=True)
    index(tmp_path / "project/old", b"fake")
    with pytest.raises(KilnError, match=f"{FILE}, sha256 {PIN.sha256}"):
        pinned.require_local([pin], [tmp_path / "project"])
    index(tmp_path / "project/new", b"real")
    pinned.require_local([pin], [tmp_path / "project"])
    assert pinned.fetch(pin, tmp_path).read_bytes() == b"real"
