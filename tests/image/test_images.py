"""Every arm's real image, read as files. `nix flake check` sets KILN_IMAGES."""

import hashlib
import json
import os
from pathlib import Path

import pytest

from kiln.formats import flags, target

IMAGES = {arm: Path(layout) for arm, layout in json.loads(os.environ["KILN_IMAGES"]).items()}
TARGET_IMAGES = [Path(layout) for layout in json.loads(os.environ["KILN_TARGET_IMAGES"])]
every_arm = pytest.mark.parametrize("arm", IMAGES)


def read(arm, name):
    return json.loads((IMAGES[arm] / name).read_bytes())


def blob(arm, descriptor):
    data = (IMAGES[arm] / "blobs" / descriptor["digest"].replace(":", "/")).read_bytes()
    assert (f"sha256:{hashlib.sha256(data).hexdigest()}", len(data)) == (
        descriptor["digest"],
        descriptor["size"],
    )
    return json.loads(data)


def manifest(arm):
    (entry,) = read(arm, "index.json")["manifests"]
    assert entry["digest"] == read(arm, "record.json")["digest"]
    return blob(arm, entry)


def sizes(arm):
    return {layer["digest"]: layer["size"] for layer in manifest(arm)["layers"]}


@every_arm
def test_the_record_lists_the_layers_that_are_there(arm):
    record = read(arm, "record.json")
    assert (record["schema"], record["arm"]) == (1, arm)
    assert [(layer["digest"], layer["size"]) for layer in record["layers"]] == list(sizes(arm).items())
    for digest, size in sizes(arm).items():
        assert (IMAGES[arm] / "blobs" / digest.replace(":", "/")).stat().st_size == size


@every_arm
def test_the_image_is_within_its_budget(arm):
    assert len(sizes(arm)) <= 40
    assert sum(sizes(arm).values()) <= 4.5e9


@pytest.mark.parametrize("arm", sorted(IMAGES.keys() - {"default", "stock", "upstream"}))
def test_a_patched_arm_costs_under_a_megabyte_more(arm):
    """An arm with a feature and a patch of its own has two layers of its own, and so may cost two."""
    own = sum(size for digest, size in sizes(arm).items() if digest not in sizes("default"))
    ours, default = (len(read(each, "record.json")["patches"]) for each in (arm, "default"))
    assert 0 < own < (2e6 if ours > default else 1e6)


def test_each_layer_of_patched_files_is_under_a_megabyte():
    small = [
        layer for layer in read("default", "record.json")["layers"] if layer["name"].startswith("patches")
    ]
    assert [(layer["name"], layer["size"] < 1e6) for layer in small] == [
        ("patches", True),
        ("patches-api", True),
    ]


@every_arm
def test_the_configuration(arm):
    record, config = read(arm, "record.json"), blob(arm, manifest(arm)["config"])["config"]
    environment = dict(entry.split("=", 1) for entry in config["Env"])
    assert config["User"] == "1000:1000"
    assert config["Labels"]["org.opencontainers.image.version"] == record["versions"]["vllm"]
    assert environment["NVIDIA_DRIVER_CAPABILITIES"] == "compute,utility"
    assert environment["NVIDIA_REQUIRE_CUDA"] == f"cuda>={record['versions']['cuda']} driver>=535"
    assert record["serve"]["env"].items() <= environment.items()


@every_arm
def test_provenance_names_the_image_and_every_package(arm):
    record, statement = read(arm, "record.json"), read(arm, "provenance.json")
    definition = statement["predicate"]["buildDefinition"]
    assert f"sha256:{statement['subject'][0]['digest']['sha256']}" == record["digest"]
    source = definition["externalParameters"]["source"]
    assert source["dirty"] or len(source["revision"]) == 40
    inputs = {each["digest"].get("sha256") for each in definition["resolvedDependencies"]}
    parts = [part for part in read(arm, "sbom.spdx.json")["packages"] if "packageFileName" in part]
    assert len(parts) == len(record["packages"])
    assert {part["checksums"][0]["checksumValue"] for part in parts} <= inputs


def test_stock_has_only_the_patches_without_which_it_cannot_start():
    names = [patch["name"] for patch in read("stock", "record.json")["patches"]]
    assert names == ["marlin-moe-sm90.patch", "unquantized-moe-offline.patch"]


def test_upstream_has_no_patch_and_no_kernel_of_ours():
    record = read("upstream", "record.json")
    assert record["patches"] == []
    assert not {layer["name"] for layer in record["layers"]} & {"marlin", "kernels"}


def test_only_its_own_arm_has_the_patch_for_atomic_adds():
    having = [arm for arm in IMAGES if "marlin-moe-atomic-add" in str(read(arm, "record.json")["patches"])]
    assert having == ["marlin-atomic"]


def test_the_record_of_each_hopper_target_says_what_is_particular_to_it():
    found = {}
    for layout in TARGET_IMAGES:
        record = json.loads((layout / "record.json").read_bytes())
        assert record["gpu_code"]["arch"] == target.of(record).arch
        found[target.of(record).name] = (
            flags.parse(record["serve"]["args"]).gpus,
            {layer["name"] for layer in record["layers"]} & {"marlin", "kernels"},
            "glm" in json.dumps([record["serve"], record["patches"]]).lower(),
        )
    assert (
        found.items()
        >= {
            "glm-5.2-4xh200": (4, {"marlin", "kernels"}, True),
            "glm-5.2-fp8-8xh200": (8, set(), True),
            "generic-hopper": (1, {"marlin"}, False),
        }.items()
    )
