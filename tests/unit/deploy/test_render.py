"""What is rendered. tests/host/deploy/test_render.py gives the same text to the real readers."""

import re
from dataclasses import replace

import pytest

from kiln.deploy import render
from kiln.deploy.render.yaml import dump
from kiln.formats.launch import Launch
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.site import Site
from tests.support.commands import kiln, refused
from tests.support.ledgers import entry, write


def service(name="prod", **changes):
    channel = Channel(name)
    channel.apply(entry("a", channel=name, **changes))
    return render.service(channel)


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        (Launch(), ["/model"]),
        (Launch("glm", args=("--seed", "1")), ["/model", "--seed", "1", "--served-model-name=glm"]),
        (Launch("glm", args=("--served_model_name", "x")), ["/model", "--served_model_name", "x"]),
        (Launch(args=("--model=/model",)), ["--model=/model"]),
        (Launch(args=("--tokenizer", "/model")), ["/model", "--tokenizer", "/model"]),
        (Launch(args=("--model", "/model/nvfp4")), ["--model", "/model/nvfp4"]),
    ],
)
def test_the_model_comes_first_unless_the_arguments_place_it(launch, expected):
    assert service(launch=launch).arguments == expected


def test_each_revision_has_its_own_folder_under_the_models_root():
    assert service().model_volume == "/srv/models/zai-org/GLM-5.2/r1"
    assert service(launch=Launch("../../etc")).model_volume == "/srv/models/etc"


def test_channels_get_distinct_names_that_kubernetes_accepts():
    channels = ["acme-corp", "Acme_Corp", "acme.corp", "acme-", "x" * 63, "x" * 62, "9"]
    names = {service(channel).name for channel in channels}
    assert len(names) == len(channels)
    assert all(re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", name) for name in names)


def rendered(service, runtime):
    return render.rendered(replace(service, site=Site(format=runtime)))


def test_only_kilns_own_images_are_confined():
    ours, other = service(), service(record=None)
    assert "--read-only" in rendered(ours, "docker")
    assert "--read-only" not in rendered(other, "docker")
    assert "runAsUser" not in rendered(other, "kubernetes")
    assert ours.cache_volume != other.cache_volume


def test_a_copy_of_the_kv_cache_gets_its_shared_memory():
    offloading = service(launch=Launch(args=("--kv-offloading-size", "127.5")))
    assert "--shm-size 144g" in rendered(offloading, "docker")
    assert re.search(r"shm_size: \W?144g", rendered(offloading, "compose"))
    assert re.search(r"sizeLimit: \W?144Gi", rendered(offloading, "kubernetes"))
    assert "--shm-size 16g" in rendered(service(), "docker")


def test_podman_gets_its_gpus_through_cdi():
    words = rendered(replace(service(), gpus=2), "podman").split()
    assert words[0] == "podman"
    assert [word for word in words if "gpu" in word] == ["nvidia.com/gpu=0", "nvidia.com/gpu=1"]


def test_yaml_quotes_whatever_could_be_misread():
    document = {"on": ["1e3", {"a": 1, "b": [], "c": None}], "plain": "\x85\u2028é\n"}
    assert dump(document) == (
        '"on":\n  - "1e3"\n  - a: 1\n    b: []\n    c: null\nplain: "\\U00000085\\U00002028é\\n"\n'
    )


def test_options_that_make_no_sense_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["render", "prod", "--ledger", write(tmp_path / "ledger", entry("a"))]
    assert f"source={tmp_path}/weights," in kiln(*command, "--model-volume", "./weights").out
    assert "write ./my weights for a folder" in refused(*command, "--model-volume", "my weights", status=2)
    assert "--port from 1" in refused(*command, "--port", 0, status=2)
    assert "does not apply to docker" in refused(*command, "--pull-secret", "x", status=2)
