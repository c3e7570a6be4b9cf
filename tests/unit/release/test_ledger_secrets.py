"""No command writes a secret into the ledger, and each has a way to pass one by reference."""

import json

import pytest

from kiln.errors import UsageError
from kiln.formats.launch import Launch
from kiln.release.ledger import ledger_file
from tests.support import oci
from tests.support.commands import kiln, refused, report
from tests.support.ledgers import entry, write

SECRET = "s3cr3tV4lue9"


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_LEDGER", str(tmp_path / "releases.jsonl"))
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "releases.jsonl", entry("a"), entry("b"))


def patched(path, runtime, server):
    if runtime == "compose":
        patch = {"services": {"vllm": server}}
    else:
        patch = {"Deployment": {"spec": {"template": {"spec": {"containers": [{"name": "vllm", **server}]}}}}}
    path.with_name("patch.json").write_text(json.dumps(patch))
    return "site", "prod", f"--format={runtime}", "--patch=patch.json"


@pytest.mark.parametrize(
    "words",
    [
        f"-e HTTPS_PROXY=http://ops:{SECRET}@proxy:3128",
        f"--env=HTTPS_PROXY=ops:{SECRET}@proxy:3128",
        f"-eHF_TOKEN={SECRET[:4]}",
        f"-e 'EXTRA_HEADER=Authorization: Bearer {SECRET}'",
        f"-e OTEL_EXPORTER_OTLP_TRACES_HEADERS=x-team={SECRET}",
        f"""--health-cmd 'curl -H "Authorization: Basic {SECRET}" localhost'""",
        f"""--health-cmd 'curl -H "X-Api-Key: {SECRET}" localhost'""",
        f"--creds ops:{SECRET}",
        f"--log-opt splunk-token={SECRET} -e MY_TOKEN={SECRET}",
    ],
)
def test_a_secret_among_a_runtimes_options_is_refused(path, words):
    before = path.read_bytes()
    for command in ("site", "deploy"):
        message = refused(command, "prod", f"--extra-args={words}", status=2)
        assert ("--secret-env" in message, SECRET in message) == (True, False)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("runtime", "server"),
    [
        ("kubernetes", {"args": ["--api-key", SECRET]}),
        ("kubernetes", {"args": ["--api-key=abc"]}),
        ("kubernetes", {"env": [{"name": "HTTPS_PROXY", "value": f"http://ops:{SECRET}@proxy"}]}),
        (
            "kubernetes",
            {"readinessProbe": {"httpGet": {"httpHeaders": [{"name": "Authorization", "value": "x"}]}}},
        ),
        ("compose", {"command": ["--api-key", SECRET]}),
        ("compose", {"environment": {"OTEL_EXPORTER_OTLP_HEADERS": f"x-team={SECRET}"}}),
    ],
)
def test_a_secret_in_a_patch_is_refused(path, runtime, server):
    assert "holds a secret" in refused(*patched(path, runtime, server), status=2)


def test_references_to_secrets_are_stored(path):
    words = "--secret hub,type=env,target=HF_TOKEN -e HF_TOKEN -e HTTPS_PROXY=http://proxy:3128 --env-file /k"
    kiln("site", "prod", "--format=podman", f"--extra-args={words}")
    kiln("site", "prod", "--unset=extra-args")
    kiln(*patched(path, "compose", {"environment": {"HF_TOKEN": "${HF_TOKEN:?}"}, "secrets": ["hub"]}))
    kiln(*patched(path, "kubernetes", {"args": ["--api-key", "$(VLLM_API_KEY)"]}), "--pull-secret=registry")
    assert report("site", "prod", "--secret-env=HTTPS_PROXY")["secret_env"] == ["HTTPS_PROXY"]
    assert SECRET not in refused("site", "prod", f"--secret-env=HF_TOKEN={SECRET}", status=2)


@pytest.mark.parametrize(
    "reason",
    [f"token {SECRET} leaked", f"The new key is {SECRET}", f"for hf_{SECRET * 3}", f"Bearer {SECRET}"],
)
def test_a_token_in_a_reason_is_left_out_and_the_rollback_goes_on(path, reason):
    assert "left out of the ledger" in kiln("rollback", "prod", "--offline", "-m", reason).err
    assert SECRET not in path.read_text()
    assert report("status", "prod")["arm"] == "a"


def test_an_ordinary_reason_is_kept_whole():
    reason = (
        "first token latency doubled; key rotation; signer key sha256:4859dc68a61d; task-1234567890123456"
    )
    assert report("rollback", "prod", "--offline", "-m", reason)["reason"] == reason


def test_telemetry_headers_are_no_variable_of_a_release(tmp_path):
    bundle = report("export", oci.make_layout(tmp_path / "layout"), "glm.tar")["file"]
    variable = f"--env=OTEL_EXPORTER_OTLP_HEADERS=x-team={SECRET}"
    assert "--secret-env" in refused("pin", "prod", bundle, variable, status=2)


def test_the_writer_itself_refuses_whichever_command_calls_it(path):
    with pytest.raises(UsageError, match="--api-key is a secret"), ledger_file.updating(path) as book:
        book.add(entry("c", launch=Launch(args=("--api-key", SECRET))))
    assert SECRET not in path.read_text()


@pytest.mark.parametrize("command", ["run", "shell"])
@pytest.mark.parametrize("setting", [f"HF_TOKEN={SECRET}", "HF_TOKEN", f"HF TOKEN={SECRET}"])
def test_a_command_with_no_ledger_names_its_own_way_to_pass_a_secret(command, setting):
    message = refused(command, f"--env={setting}", status=2)
    assert [word for word in ("ledger", "kiln site", SECRET) if word in message] == []
    assert "--secret-env" in message or " " in setting
