"""`kiln site`, and what `render` makes of it."""

import json

import pytest

from kiln.deploy import render
from kiln.deploy.render import kubernetes
from kiln.deploy.render.patch import merged
from kiln.formats.launch import Launch
from kiln.release.ledger import ledger_file
from kiln.release.ledger.site import Site
from tests.support import oci
from tests.support.commands import kiln, refused, report
from tests.support.ledgers import digest, entry, write


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_LEDGER", str(tmp_path / "releases.jsonl"))
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "releases.jsonl", entry("a"), entry("b", launch=Launch("zai-org/GLM-5.2", "r2")))


def test_a_rollback_keeps_the_address_and_the_volumes_and_finds_its_own_weights():
    kiln(
        "site",
        "prod",
        "--bind=0.0.0.0",
        "--port=9000",
        "--model-volume=/data/{revision}",
        "--cache-volume=/fast",
    )
    before = kiln("render", "prod~1").out
    kiln("rollback", "prod", "--offline")
    for text in (before, kiln("render", "prod").out):
        for part in ("--publish 0.0.0.0:9000:8000", "source=/data/r1,", "source=/fast,", digest("a")):
            assert part in text
    assert "no release 1 back" in refused("render", "prod~1")


def test_a_flag_wins_and_stores_nothing():
    kiln("site", "prod", "--format=podman", "--port=9000", "--extra-args=--cpus 32")
    assert ":9001:8000" in kiln("render", "prod", "--port=9001").out
    other = kiln("render", "prod", "--format=kubernetes")
    assert ("port: 9000" in other.out, "stored --extra-args is not for kubernetes" in other.err) == (
        True,
        True,
    )
    assert report("site", "prod")["port"] == 9000
    assert report("site", "prod", "--unset=port")["port"] is None
    assert "add --unset extra-args" in refused("site", "prod", "--format=compose", status=2)


def test_podman_gets_room_for_threads_and_a_way_past_selinux():
    text = kiln("render", "prod", "--format=podman").out
    assert ("--pids-limit -1" in text, "label=disable" in text) == (True, True)
    assert "label=" not in kiln("render", "prod", "--format=podman", "--selinux=keep").out


@pytest.mark.parametrize(
    ("more", "probe"),
    [
        ((), {"httpGet": {"path": "/health", "port": "http"}}),
        (("--ssl-certfile=c",), {"httpGet": {"path": "/health", "port": "http", "scheme": "HTTPS"}}),
        (("--ssl-certfile=c", "--ssl-cert-reqs=2"), {"tcpSocket": {"port": "http"}}),
    ],
)
def test_ports_and_probes_follow_the_pinned_flags(path, more, probe):
    write(path, entry("c", launch=Launch(args=("--port", "9443", "--shutdown-timeout=300", *more))))
    channel = ledger_file.read(path).channel("prod")
    deployment, _ = kubernetes.objects(render.service(channel, site=Site(format="kubernetes")))
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert (container["ports"][0]["containerPort"], pod["terminationGracePeriodSeconds"]) == (9443, 320)
    assert probe.items() <= container["readinessProbe"].items()
    for asks in (container["startupProbe"], container["livenessProbe"]):
        if "tcpSocket" not in probe:
            assert asks["exec"]["command"][-2:] == ["9443", probe["httpGet"].get("scheme", "http").lower()]
        assert ("tcpSocket" in asks) == ("tcpSocket" in probe)
    assert "--publish 127.0.0.1:80:9443" in kiln("render", "prod", "--port=80").out
    assert "target: 9443" in kiln("render", "prod", "--format=compose").out


def test_a_patch_merges_by_key_and_by_name():
    base = {"a": 1, "b": 2, "list": [{"name": "x", "kept": 1}], "words": ["p"]}
    patch = {"b": None, "list": [{"name": "x", "new": 2}, {"name": "y"}], "words": ["q"]}
    assert merged(base, patch) == {
        "a": 1,
        "list": [{"name": "x", "kept": 1, "new": 2}, {"name": "y"}],
        "words": ["p", "q"],
    }


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--namespace=glm"], "--namespace does not apply to docker"),
        (["--format=kubernetes", "--memory=256"], "a size with its unit"),
        (["--format=kubernetes", "--namespace=GLM"], "lower-case"),
        (["--format=kubernetes", "--node-selector=h200"], "LABEL=VALUE"),
        (["--extra-args=-e HF_TOKEN=abc"], "holds a secret"),
        (["--extra-args=--env=HF_TOKEN=abc"], "holds a secret"),
        (["--extra-args=--name other"], "cannot hold --name"),
        (["--host=tcp://me:password@gpu1"], "holds a secret"),
        (["--gpu-ids=0,0"], "one GPU twice"),
        (["--gpu-ids=all"], "indices or UUIDs"),
        (["--format=kubernetes", "--replicas=0"], "at least 1"),
        (["--replicas=2"], "does not apply to docker"),
        (["--port=1", "--unset=port"], "both set and unset"),
    ],
)
def test_a_bad_setting_is_named_and_not_stored(path, words, named):
    before = path.read_bytes()
    assert named in refused("site", "prod", *words, status=2)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("patch", "named"),
    [
        ({"spec": {}}, "its objects are Deployment, Service"),
        ({"Deployment": {"env": [{"name": "HF_TOKEN", "value": "abc"}]}}, "holds a secret"),
        ({"Deployment": {"spec": None}}, "must leave spec.template.spec.containers"),
        (
            {
                "Deployment": {
                    "spec": {"template": {"spec": {"containers": [{"name": "vllm", "env": ["A=1"]}]}}}
                }
            },
            "must leave env a list of objects",
        ),
    ],
)
def test_a_bad_patch_is_named(path, patch, named):
    path.with_name("patch.json").write_text(json.dumps(patch))
    assert named in refused("site", "prod", "--format=kubernetes", "--patch=patch.json", status=2)


def test_a_secret_may_be_referred_to(path):
    variable = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "HF_TOKEN"}}}
    pod = {"containers": [{"name": "vllm", "env": [variable]}]}
    path.with_name("patch.json").write_text(json.dumps({"Deployment": {"spec": {"template": {"spec": pod}}}}))
    kiln("site", "prod", "--extra-args=--env HF_TOKEN --env-file /etc/secrets")
    kiln("site", "prod", "--format=kubernetes", "--patch=patch.json", "--unset=extra-args")
    assert '"hub"' in kiln("render", "prod").out


@pytest.mark.parametrize(
    "words", [["rollback", "prod", "--port=1"], ["rollback", "prod", "--every-byte"], ["status", "--gpus=0"]]
)
def test_a_flag_that_would_do_nothing_is_refused(words):
    assert "applies only with" in refused(*words, status=2)


def test_a_volume_may_be_mounted_twice_and_a_mount_changed_by_its_name():
    model = {"name": "model", "mountPath": "/model"}
    mounts = [{"name": "tls", "mountPath": "/crt"}, {"name": "tls", "mountPath": "/key"}]
    again = {"name": "model", "mountPath": "/draft"}
    assert merged([model], [{"name": "model", "subPath": "glm"}, again, *mounts]) == [
        model | {"subPath": "glm"},
        again,
        *mounts,
    ]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"services": {"vllm": {"environment": ["TZ=UTC"]}}}', "services.vllm.environment as an object"),
        ('{"services": {"vllm": {"command": "--seed 1"}}}', "services.vllm.command as a list"),
        ('{"services": {"vllm": {"cpus": 8}, "vllm": {"init": true}}}', "has 'vllm' twice"),
        ('{"services": {"vllm": {"cpus": NaN}}}', "not valid JSON"),
        ('{"services":' * 400 + "1" + "}" * 400, "levels deep"),
        ("services:\n  vllm: {cpus: 8}", "it cannot be YAML"),
    ],
    ids=range(6),
)
def test_a_patch_that_would_lose_something_is_refused(path, text, named):
    path.with_name("patch.yaml").write_text(text)
    assert named in refused("site", "prod", "--format=compose", "--patch=patch.yaml", status=2)


def test_no_value_of_a_repeated_option_is_lost():
    assert report("site", "prod", "--extra-args=--cpus 32", "--extra-args=--init")["extra_args"] == [
        "--cpus",
        "32",
        "--init",
    ]
    assert "only once" in refused("site", "prod", "--patch=a.json", "--patch=b.json", status=2)
    assert "only once" in refused("policy", "prod", "--gates=replay", "--gates=startup", status=2)


def test_a_volume_is_read_as_it_was_meant(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ops")
    assert report("site", "prod", "--model-volume=~/glm")["model_volume"] == "/home/ops/glm"
    assert "{rev} stays as it is" in kiln("site", "prod", "--model-volume=/data/{rev}").err
    assert "only in --model-volume" in refused("site", "prod", "--cache-volume=/fast/{revision}", status=2)


@pytest.mark.parametrize("words", ["--network host", "--ipc host --net=host"])
def test_on_the_hosts_network_no_address_is_promised(words):
    kiln("site", "prod", "--port=9000", "--extra-args=--ipc host")
    assert "sets the address; add --unset port" in refused("site", "prod", f"--extra-args={words}", status=2)
    rendered = kiln("render", "prod", f"--extra-args={words}")
    assert "0.0.0.0:8000:8000" in rendered.out
    assert "the stored --port does not apply" in rendered.err


def test_render_advises_a_stop_that_drains_on_the_sites_own_host():
    assert "docker --context gpu1 stop kiln-prod && " in kiln("render", "prod", "--host=gpu1").err


def test_what_the_images_own_profile_sets_reaches_the_runtime(path):
    serve = {
        "args": ["--port", "9443", "--shutdown-timeout", "300", "--kv-offloading-size", "128"],
        "env": {},
    }
    kiln("export", oci.make_layout(path.with_name("layout"), serve=serve), "glm.tar")
    kiln("pin", "prod", "glm.tar")
    for part in ("127.0.0.1:9443:9443", "--stop-timeout 320", "--shm-size 144g"):
        assert part in kiln("render", "prod").out
    kiln("pin", "prod", "glm.tar", "--serve-args=--port 9000")
    assert "127.0.0.1:9000:9000" in kiln("render", "prod").out


def test_a_release_gets_the_first_of_the_chosen_gpus_and_is_refused_too_few():
    assert "gpu=7" in kiln("render", "prod", "--format=podman", "--gpu-ids=7,6,5,4,3").out
    assert "gpu=3" not in kiln("render", "prod", "--format=podman", "--gpu-ids=7,6,5,4,3").out
    assert "takes 4 GPUs, and --gpu-ids names 2" in refused("render", "prod", "--gpu-ids=0,1", status=2)


@pytest.mark.parametrize(
    ("words", "is_open"),
    [
        ([], False),
        (["--bind=::1", "--extra-args=-p 127.0.0.1:9000:8000"], False),
        (["--bind=::"], True),
        (["--bind=192.0.2.1"], True),
        (["--extra-args=--network host"], True),
        (["--extra-args=-p9000:8000"], True),
        (["--extra-args=--publish=192.0.2.1:9000:8000"], True),
        (["--extra-args=-P"], True),
    ],
)
def test_every_way_to_let_others_reach_a_server_demands_a_key(words, is_open):
    assert ("VLLM_API_KEY:?" in kiln("render", "prod", *words).out) == is_open


def test_the_kubernetes_secret_is_optional_only_if_the_site_says_so():
    assert "optional: false" in kiln("render", "prod", "--format=kubernetes").out
    assert "optional: true" in kiln("render", "prod", "--format=kubernetes", "--no-api-key").out
