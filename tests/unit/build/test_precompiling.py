"""The list of kernels to precompile, their archive's hashes, and the strict switch."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from kiln.build import gpucode
from kiln.build.builders import precompiled_sources
from kiln.build.gpucode.elf import DamagedError
from kiln.build.gpucode.listing import PRECOMPILED
from kiln.errors import KilnError, UsageError
from kiln.formats import flags, server_log
from kiln_vllm import facts
from kiln_vllm.doctor import libraries
from kiln_vllm.entrypoint import quick_start, serve
from kiln_vllm.jit import archive, for_deepgemm, kernel_list
from kiln_vllm.jit.kernel_list import Variant
from tests.support import gpucode as made

ROOT = Path(__file__).parents[3]
SAMPLE = ROOT / "tests/samples/kernel-list-1.json"


def triton(**parameters):
    return Variant("triton", "vllm.ops:kernel", parameters)


def test_a_list_of_version_1_reads_whole_and_is_written_the_same():
    versions, variants = kernel_list.parse(SAMPLE.read_bytes(), "the sample")
    assert {each.compiler for each in variants} == {"cutedsl", "deepgemm", "triton"}
    assert kernel_list.write(versions, reversed(variants)) == SAMPLE.read_text()


def test_values_that_python_calls_equal_stay_apart():
    variants = [Variant("cutedsl", "vllm.ops:GEMM", {"k": 8, "flag": flag}) for flag in (1, True, 1)]
    _, read = kernel_list.parse(kernel_list.write({}, variants).encode(), "the list")
    assert [repr(each.parameters["flag"]) for each in read] == ["1", "True"]
    assert len({each.label for each in read}) == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schema": 1', '"schema": 2', "has schema 2, and this kiln reads up to 1"),
        ('"compiler": "triton"', '"compiler": "Triton"', "must be 'cutedsl' or 'deepgemm' or 'triton'"),
        ('"variants"', '"variant"', "did you mean variants?"),
        ("]}", "", "is not valid JSON"),
    ],
)
def test_a_slip_in_a_list_is_named(old, new, message):
    with pytest.raises(KilnError, match=re.escape(message)):
        kernel_list.parse(SAMPLE.read_text().replace(old, new, 1).encode(), "mine.json")


@pytest.mark.parametrize("path", sorted(ROOT.glob("targets/*.json")), ids=lambda path: path.name)
def test_a_targets_list_was_made_with_the_pinned_vllm_and_compilers(path):
    pins = json.loads((ROOT / "nix/locks/wheels.json").read_bytes())["pins"]
    pinned = {pin["name"]: pin["version"] for pin in pins if pin["kind"] == "wheel"}
    versions, _ = kernel_list.parse(path.read_bytes(), path.name)
    assert "vllm" in versions
    assert versions == {name: pinned[name] for name in versions}, (
        "make it again, as docs/operate/start-up.md says"
    )


def test_mixes_of_alignment_are_added_and_mixes_of_tiles_are_not():
    seen = [triton(rows="=1", table="*i32:D"), triton(rows="i32:D", table="*i32:")]
    assert [each.parameters for each in kernel_list.with_every_mix(seen)] == [
        {"rows": rows, "table": table} for rows in ("=1", "i32:D") for table in ("*i32:", "*i32:D")
    ]
    for other in ({"TILE": "=64"}, {"table": "*i64:D"}):
        tiled = [triton(rows="i32:", TILE="=1", table="*i32:D")]
        tiled.append(triton(**{**tiled[0].parameters, "rows": "i32:D", **other}))
        assert len(kernel_list.with_every_mix(tiled)) == 2


def test_a_length_that_was_1_in_one_variant_is_1_in_each_where_it_varies():
    """Only some orders of arrival leave a rank one token of a sharded prompt."""
    seen = [triton(rows="=1", positions="=None"), triton(rows="i32:D", positions="*i64:D")]
    seen += [triton(rows=rows, positions="*i32:D") for rows in ("i32:", "i32:D")]
    added = [each for each in kernel_list.with_every_mix(seen) if each not in seen]
    assert added == [triton(rows="=1", positions="*i32:D")]
    assert len(kernel_list.with_every_mix(seen[1:])) == 3


@pytest.mark.parametrize("path", sorted(ROOT.glob("targets/*.json")), ids=lambda path: path.name)
def test_a_targets_list_has_every_mix(path):
    assert kernel_list.with_every_mix(listed := kernel_list.read([path])) == listed


DEEPGEMM = """
#include <deep_gemm/scheduler/plan.cuh>
using namespace deep_gemm;
static void __instantiate_kernel() {
    auto ptr = reinterpret_cast<void*>(&sched::plan<
        256, 132, false
    >);
};
"""


def test_deepgemms_source_is_listed_only_if_it_is_one_instance():
    variant = for_deepgemm.describe(DEEPGEMM, ["--cubin", "-O3"])
    assert "&deep_gemm::sched::plan<256,132,false>" in for_deepgemm.source(variant)
    assert variant.parameters["flags"] == "--cubin -O3"
    assert for_deepgemm.describe(f"#define NO_CHECKS{DEEPGEMM}", []) is None


def test_an_edited_header_or_another_flag_is_another_deepgemm_kernel(tmp_path):
    header = tmp_path / "deep_gemm/common/math.cuh"
    header.parent.mkdir(parents=True)
    keys = set()
    for text, flag in (("a", "-O3"), ("b", "-O3"), ("a", "-O2")):
        header.write_text(text)
        keys.add(for_deepgemm.key(for_deepgemm.describe(DEEPGEMM, [flag]), tmp_path))
    assert len(keys) == 3


def test_a_patch_changes_a_kernel_only_at_or_above_its_last_line(tmp_path):
    lines = b"import triton\ndef kernel():\n    pass\n"
    sources = dict.fromkeys(
        ["below.py", "above.py", "absent.py"], (3, precompiled_sources.first_lines(lines, 3))
    )
    (tmp_path / "below.py").write_bytes(lines + b"print()\n")
    (tmp_path / "above.py").write_bytes(b"import os\n" + lines)
    assert precompiled_sources.changed(sources, tmp_path) == ["above.py"]


def cubin(text):
    data = made.cubin({"kernel": text})
    return data[:18] + b"\xbe" + data[19:]


def listing(path, **members):
    archive.write(path, {f"key/{name.replace('_', '.')}": data for name, data in members.items()})
    return gpucode.inventory({PRECOMPILED: gpucode.scan(path)})


def test_each_variant_in_the_archive_has_its_own_hash(tmp_path):
    path = tmp_path / "kernels.zip"
    old = listing(path, a_cubin=cubin(b"1"), a_json=b"{}", b_o=made.elf({".rodata": cubin(b"2")}))
    new = listing(path, a_cubin=cubin(b"1"), b_o=made.elf({".rodata": cubin(b"3")}), c_cubin=cubin(b"1"))
    assert gpucode.covers(f"/{PRECOMPILED}")
    assert gpucode.changed_kernels(old, new) == {
        f"/{PRECOMPILED}": {"added": ["c"], "removed": [], "changed": ["b"]}
    }


def test_a_damaged_archive_is_named(tmp_path):
    path = tmp_path / "kernels.zip"
    with pytest.raises(DamagedError, match=r"a\.o holds no machine code"):
        listing(path, a_o=made.elf({}))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DamagedError, match="not a whole archive"):
        gpucode.scan(path)


def test_the_doctor_sees_precompiled_kernels_that_only_one_side_has():
    with_them = {"gpu_code": {"libraries": [{"path": f"/{PRECOMPILED}", "sha256": "0" * 64, "kernels": 1}]}}
    without = {"gpu_code": {"libraries": []}}
    assert libraries.check_precompiled(without, without) is None
    assert libraries.check_precompiled(without, with_them).status == "fail"
    assert f"cannot read /{PRECOMPILED}" in libraries.check_precompiled(with_them, without).detail


def test_the_strict_switch_is_never_ignored():
    image = facts.Facts("ab" * 32, "default", [], {})
    with pytest.raises(UsageError, match=r"lacks fast-start\.patch"):
        serve.environment(image, {"KILN_STRICT_KERNELS": "1"})
    image = replace(image, patches=["fast-start"])
    with pytest.raises(UsageError, match="must be 0 or 1, not 'yes'"):
        serve.environment(image, {"KILN_STRICT_KERNELS": "yes"})
    assert serve.environment(image, {"KILN_STRICT_KERNELS": "1"})["FLASHINFER_DISABLE_JIT"] == "1"
    assert "FLASHINFER_DISABLE_JIT" not in serve.environment(image, {"KILN_STRICT_KERNELS": "0"})


@pytest.mark.parametrize(
    ("patches", "user", "names"),
    [
        (["fast-start"], [], {"VLLM_WORKER_MULTIPROC_METHOD", "TORCH_COMPILE_DISABLE"}),
        (["fast-start"], ["-cc.mode=3"], {"VLLM_WORKER_MULTIPROC_METHOD"}),
        (["fast-start"], ["--compilation-config={}"], {"VLLM_WORKER_MULTIPROC_METHOD"}),
        ([], [], set()),
    ],
)
def test_torch_compile_is_turned_off_only_where_the_flags_leave_it_nothing_to_do(patches, user, names):
    image = facts.Facts("ab" * 32, "default", ["--compilation-config", '{"mode": 0}'], {}, patches=patches)
    assert quick_start.defaults(image, flags.effective(image.args, user)).keys() == names


def test_the_start_up_check_reports_what_was_compiled_or_refused(capsys, monkeypatch):
    log = (ROOT / "tests/samples/vllm-0.35.0/default.log").read_text()

    def report(log):
        checks = server_log.check(log, server_log.Asked([], patches=["fast-start"]))
        return next((each.ok, each.detail) for each in checks if each.name == "precompiled kernels")

    archive.announce("Triton", "fused_moe_kernel")
    assert report(log) == (True, "the server compiled none")
    assert report(log + capsys.readouterr().err) == (
        None,
        "compiled here, with no hash: Triton's fused_moe_kernel",
    )
    monkeypatch.setenv("KILN_STRICT_KERNELS", "1")
    with pytest.raises(archive.NotInImage) as refusal:
        archive.refuse_if_strict("Triton", "fused_moe_kernel")
    assert server_log.faults(f"{log}\n{refusal.value}") == [str(refusal.value)]
