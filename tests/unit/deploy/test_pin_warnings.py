"""What `kiln pin` says of arguments that would fail only once the old server has been stopped."""

import pytest

from tests.support import oci
from tests.support.commands import kiln, refused, report


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_LEDGER", str(tmp_path / "releases.jsonl"))
    return report("export", oci.make_layout(tmp_path / "layout"), tmp_path / "glm.tar")["file"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--max-modle-len 8192", "did you mean --max-model-len?"),
        ("--seed", "--seed needs a value"),
        ("--host 127.0.0.1", "no client outside"),
        ("--config /model/site.yaml", "cannot read /model/site.yaml"),
        ("zai-org/GLM-5.2", "mounts and checks only /model"),
    ],
)
def test_a_doubtful_argument_is_named(bundle, words, said):
    assert said in kiln("pin", "prod", bundle, f"--serve-args={words}").err


def test_sound_arguments_get_no_warning_and_may_come_in_parts(bundle):
    parts = ["--serve-args=/model/nvfp4 -tp 4 --host 0.0.0.0", "--serve-args=-cc.mode=3"]
    assert "warning" not in kiln("pin", "prod", bundle, *parts).err
    assert report("status", "prod")["args"] == ["/model/nvfp4", "-tp", "4", "--host", "0.0.0.0", "-cc.mode=3"]


def test_what_could_not_be_deployed_is_not_pinned(bundle):
    assert "--port takes a whole number" in refused(
        "pin", "prod", bundle, "--serve-args=--port http", status=2
    )
    assert report("status") == []


def test_a_later_pin_keeps_the_settings_and_new_ones_keep_what_clients_depend_on(bundle, tmp_path):
    later = report("export", oci.make_layout(tmp_path / "later", "later"), tmp_path / "later.tar")["file"]
    clients = ["--ssl-certfile", "/tls/crt", "--served-model-name", "glm", "old-name"]
    kiln("pin", "prod", bundle, f"--serve-args=--seed 1 {' '.join(clients)}", "--env=A=b")
    kept = report("pin", "prod", later)
    assert (kept["args"], kept["env"]) == (["--seed", "1", *clients], {"A": "b"})
    assert "had --seed, A, which this one does not" in kiln("pin", "prod", later, "--serve-args=-tp 2").err
    assert report("status", "prod")["args"] == ["-tp", "2", *clients]
    assert report("pin", "prod", later, "--serve-args=--ssl-certfile=new")["args"][:2] == [
        "--ssl-certfile=new",
        "--served-model-name",
    ]
    assert report("pin", "prod", later, "--no-inherit")["args"] == []
