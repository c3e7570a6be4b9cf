from kiln.release import kernels
from kiln.release.diff import flags
from tests.support import oci
from tests.support.commands import kiln, report


def test_each_kind_of_difference_is_reported(tmp_path):
    old = oci.make_layout(tmp_path / "old", "stock")
    new = oci.make_layout(
        tmp_path / "new",
        moe=b"faster",
        versions={"vllm": "0.36.0", "torch": "2.14.0"},
        packages=[{"name": "torch", "version": "2.15.0", "kind": "pypi"}],
        patches=[{"name": "budget", "sha256": "b"}],
        compiler_flags={"nvcc": ["-O2"]},
        serve={"args": ["--tensor-parallel-size=8", "--seed", "-1"], "env": {}},
    )
    found = report("diff", old, new)
    assert found["versions"] == {"vllm": {"old": "0.35.0", "new": "0.36.0"}}
    assert found["packages"] == {"pypi:torch": {"old": "2.14.0", "new": "2.15.0"}}
    assert found["patches"] == {
        "budget": {"old": None, "new": "b"},
        "ceiling": {"old": oci.sha256(b"ceiling"), "new": None},
    }
    assert found["compiler_flags"] == {"nvcc": {"old": ["-O3"], "new": ["-O2"]}}
    assert found["serve_args"] == {
        "--async-scheduling": {"old": True, "new": None},
        "--seed": {"old": None, "new": "-1"},
        "--tensor-parallel-size": {"old": "4", "new": "8"},
    }
    assert found["serve_env"] == {"BACKEND": {"old": "trtllm", "new": None}}
    assert found["identity"]["marlin"]["new"] == oci.record(new)["marlin"]["sha256"]
    assert found["kernels"] == {oci.MOE: {"added": [], "removed": [], "changed": ["marlin_moe"]}}
    assert list(found["config"]) == ["Cache folder"]
    sizes = [oci.blob(new, oci.layer(new, name)).stat().st_size for name in ("kernels", "patches")]
    assert found["pull"]["bytes"] == sum(sizes)
    shown = " ".join(kiln("diff", old, new).out.split())
    for part in ("2.14.0 -> 2.15.0", "budget added", "changed marlin_moe", f"pulls {sum(sizes)} B"):
        assert part in shown


def test_a_layer_above_a_changed_one_is_counted_for_runtimes_that_pull_it_again(tmp_path):
    old, new = oci.make_layout(tmp_path / "old"), oci.make_layout(tmp_path / "new", moe=b"faster")
    kernels, patches = (layer["size"] for layer in oci.record(new)["layers"][2:])
    pull = report("diff", old, new)["pull"]
    assert (pull["bytes"], pull["bytes_without_blob_reuse"]) == (kernels, kernels + patches)


def test_an_image_does_not_differ_from_itself(tmp_path):
    layout = oci.make_layout(tmp_path)
    found = report("diff", layout, layout)
    assert {key for key, value in found.items() if value} == {"old", "new", "pull"}
    assert found["pull"]["bytes"] == found["pull"]["bytes_without_blob_reuse"] == 0


def test_patches_in_another_order_differ(tmp_path):
    patches = [{"name": name, "sha256": name} for name in "ab"]
    old = oci.make_layout(tmp_path / "old", patches=patches)
    new = oci.make_layout(tmp_path / "new", patches=patches[::-1])
    assert report("diff", old, new)["patches"] == {"(order)": {"old": ["a", "b"], "new": ["b", "a"]}}


def test_with_no_record_the_contents_are_unknown_and_not_called_equal(tmp_path):
    old, new = oci.make_foreign_layout(tmp_path / "old"), oci.make_layout(tmp_path / "new")
    found = report("diff", old, new)
    assert found["packages"] is found["kernels"] is None
    assert found["pull"]["bytes"] == found["pull"]["total_bytes"] > 200_000
    assert "has no record" in kiln("diff", old, new).out


def test_a_command_line_is_read_by_flag():
    words = [
        "/model",
        "-tp",
        "2",
        "--served_model_name",
        "a",
        "b",
        "-cc.mode=3",
        "--no-async-scheduling",
        "-tp=4",
    ]
    assert flags(words) == {
        "(positional)": "/model",
        "--tensor-parallel-size": "4",
        "--served-model-name": "a b",
        "--compilation-config": '{"mode":3}',
        "--no-async-scheduling": True,
    }


def test_a_recompiled_kernel_is_a_change_to_the_one_that_it_replaces():
    def listing(**libraries):
        paths = {"wheel": "/vllm/_C.abi3.so", "patched": "/vllm/_C.cpython-312-x86_64-linux-gnu.so"}
        return {"schema": 1, "libraries": {paths[name]: {"kernels": own} for name, own in libraries.items()}}

    # As in the pinned wheel. Another build of the file gives other hashes.
    namespace = "66_GLOBAL__N__49227196_33_fused_qknorm_rope_cache_kernel_cu_44865409"
    hidden = f"_ZN4vllm{namespace}24qknorm_rope_cache_kernelIfEEv"
    wheel = {hidden: "a", "_Z4keptPf": "b", "_Z4samePf": "c"}
    patched = {hidden.replace("49227196", "0badf00d"): "edited", "_Z4samePf": "c", "_Z3newPf": "d"}
    assert kernels.changed(listing(wheel=wheel), listing(wheel=wheel, patched=patched)) == {
        "/vllm/_C.abi3.so": {"added": ["_Z3newPf"], "removed": [], "changed": [hidden]}
    }
    assert [kernels.readable(name) for name in (hidden, "_Z3newPf", "plain")] == [
        "vllm::qknorm_rope_cache_kernel",
        "new",
        "plain",
    ]
