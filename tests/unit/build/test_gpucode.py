import contextlib
import hashlib
import io
import json
from pathlib import Path

import pytest

from kiln.build.gpucode import changed_kernels, covers, inventory, marlin_of, scan, summary
from kiln.build.gpucode.audit import require_marlin
from kiln.errors import KilnError
from tests.support.gpucode import cubin, elf, entry, fatbin, library, linked, ptx_entry

SAMPLES = Path(__file__).parents[2] / "samples"
FLOAT16, BFLOAT16, FLOAT4, UINT4 = 1125899906910725, 1125899906909960, 562949953487106, 1125899906843648


def moe(activation, weight, threads=128):
    return f"_ZN16marlin_moe_wna166MarlinILl{activation}ELl{weight}ELi{threads}EEEv"


def dense(activation):
    return f"_ZN6marlin6MarlinILl{activation}ELl{FLOAT4}ELi128EEEv"


NVFP4 = moe(BFLOAT16, FLOAT4)
REPACK = "_ZN6marlin25gptq_marlin_repack_kernelILi256ELi4EEEvPKjPjii"


def read(data):
    return scan(io.BytesIO(data))


def listing(**files):
    return inventory({f"{name}.so": read(data) for name, data in files.items()})


def test_each_level_changes_with_its_own_code_alone():
    def build(one=b"1", other_gpu=b"3", ptx="one"):
        hopper = entry("sm_90a", cubin({"one": one, "two": b"2"}))
        return read(linked(fatbin(hopper, entry("sm_80", cubin({"one": other_gpu})), ptx_entry([ptx]))))

    def differences(other):
        base = build()
        assert other["sha256"] != base["sha256"]
        levels = ("machine_code", "ptx", "kernels")
        return [key for level in levels for key in base[level] if base[level][key] != other[level][key]]

    assert differences(build(one=b"9")) == ["sm_90a", "one"]
    assert differences(build(other_gpu=b"9")) == ["sm_80"]
    assert differences(build(ptx="renamed")) == ["compute_80"]


def test_compression_and_link_order_change_only_the_file_hash():
    one, two = cubin({"one": b"1"}), cubin({"two": b"2"})
    packed = read(linked(fatbin(entry("sm_90", one)), bytes(24), fatbin(entry("sm_90", two))))
    plain = read(linked(fatbin(entry("sm_90", two, False)), fatbin(entry("sm_90", one, False))))
    assert packed.pop("sha256") != plain.pop("sha256")
    assert packed == plain


@pytest.mark.parametrize(
    ("section", "runs"),
    [
        (".nv.constant0.k", True),
        (".nv.constant2.k", True),
        (".nv.constant3", True),
        (".nv.global.init", True),
        (".nv.shared.k", True),
        (".debug_line", False),
        (".note.nv.tkinfo", False),
    ],
)
def test_a_kernel_hash_covers_what_the_kernel_reads(section, runs):
    extended = read(linked(fatbin(entry("sm_90", cubin({"k": b"1"}, {section: b"data"})))))
    assert (extended["kernels"] != read(library({"k": b"1"}))["kernels"]) is runs


def test_both_copies_of_one_kernel_count():
    def copies(*texts):
        return read(linked(*(fatbin(entry("sm_90", cubin({"k": text}))) for text in texts)))["kernels"]["k"]

    assert len({copies(b"1"), copies(b"2"), copies(b"1", b"2")}) == 3


@pytest.mark.parametrize(
    ("machine_code", "ptx", "needs_ptx"),
    [
        ("sm_80", "compute_80", True),
        ("sm_100", "compute_90a", True),
        ("sm_90", "compute_80", False),
        ("sm_90a", "compute_90a", False),
        ("sm_100", "compute_100", False),
    ],
)
def test_ptx_is_needed_where_hopper_has_no_machine_code(machine_code, ptx, needs_ptx):
    found = read(linked(fatbin(entry(machine_code, cubin({"k": b"1"})), ptx_entry(["k"], ptx))))
    assert found["needs_ptx"] == ({"k": "9.2"} if needs_ptx else {})


def test_the_marlin_hash_covers_dense_and_moe_and_nothing_else():
    def headline(ours=b"1", theirs=b"2", other=b"3"):
        files = listing(a=library({NVFP4: ours}), b=library({dense(BFLOAT16): theirs, "attention": other}))
        return summary(files)["marlin"]["sha256"]

    assert headline() == headline(other=b"9")
    assert len({headline(), headline(ours=b"9"), headline(theirs=b"9")}) == 3


def test_marlin_of_files_equals_the_record(tmp_path):
    data = library({NVFP4: b"1"})
    (tmp_path / "copy").write_bytes(data)
    recorded = summary(listing(a=data, b=library({"attention": b"2"})))["marlin"]
    assert recorded["libraries"] == [
        {"path": "/a.so", "sha256": hashlib.sha256(data).hexdigest(), "kernels": 1}
    ]
    assert marlin_of({"/a.so": tmp_path / "copy"}) == recorded


def test_the_audit_passes_over_marlin_that_is_replaced_or_refused():
    upstream = library({}, ptx=[NVFP4, REPACK, moe(FLOAT16, UINT4), dense(FLOAT16), "attention"])
    files = listing(upstream=upstream, ours=library({NVFP4: b"1", REPACK: b"2"}))
    require_marlin(files)
    audit = summary(files)["gpu_code"]
    assert audit["needs_ptx"] == [
        {"path": "/upstream.so", "kernels": 1, "ptx_version": "9.2", "cuda": "13.2"}
    ]
    assert audit["oldest_driver"] == {"cuda": "13.0", "version": "580.65.06"}


@pytest.mark.parametrize(
    ("ours", "ptx"),
    [
        ([], NVFP4),
        ([moe(FLOAT16, UINT4)], NVFP4),
        ([NVFP4], moe(BFLOAT16, FLOAT4, threads=256)),
        ([NVFP4], REPACK),
        ([NVFP4], dense(BFLOAT16)),
        ([NVFP4], "a_new_marlin_kernel"),
    ],
)
def test_the_audit_fails_on_marlin_that_the_driver_would_compile(ours, ptx):
    files = listing(upstream=library({}, ptx=[ptx]), ours=library(dict.fromkeys(ours, b"1")))
    with pytest.raises(KilnError, match=rf"upstream\.so leaves 1 Marlin kernels .* {ptx}"):
        require_marlin(files)


def test_the_audit_fails_when_there_is_no_marlin_at_all():
    with pytest.raises(KilnError, match="no Marlin machine code"):
        require_marlin(listing(a=library({"attention": b"1"})))


def test_changed_kernels_are_named():
    same = library({"same": b"0"})
    old = listing(a=library({"kept": b"1", "edited": b"2", "gone": b"3"}), b=same)
    new = listing(a=library({"kept": b"1", "edited": b"9", "new": b"3"}), b=same)
    assert changed_kernels(old, new) == {
        "/a.so": {"added": ["new"], "removed": ["gone"], "changed": ["edited"]}
    }


def test_the_stored_format_and_its_hashes_never_move():
    sample = json.loads((SAMPLES / "kernels-1.json").read_text())
    data = linked(fatbin(entry("sm_90", cubin({"marlin": b"1"}), compress=False)))
    assert listing(a=data) == sample
    line = f"marlin {sample['libraries']['/a.so']['kernels']['marlin']}\n"
    assert summary(sample)["marlin"]["sha256"] == hashlib.sha256(line.encode()).hexdigest()
    with pytest.raises(KilnError, match=r"schema 2.* upgrade kiln"):
        summary({**sample, "schema": 2})
    with pytest.raises(KilnError, match="not a list of kernels"):
        summary([])


@pytest.mark.parametrize("data", [b"", b"INPUT(libc.so.6)", elf({".text": b"host code"})])
def test_a_file_without_gpu_code_is_passed_over(data):
    assert read(data) is None


@pytest.mark.parametrize("compress", [True, False])
def test_any_damaged_byte_is_an_error_or_another_hash(compress):
    data = linked(fatbin(entry("sm_90", cubin({"k": b"1"}), compress)), fatbin(ptx_entry(["p"])))
    for index in range(len(data)):
        with contextlib.suppress(KilnError):
            assert read(data[:index] + bytes([data[index] ^ 0xFF]) + data[index + 1 :]) != read(data)


def test_a_file_cut_short_is_named(tmp_path):
    (tmp_path / "short.so").write_bytes(library({"k": b"1"})[:-20])
    with pytest.raises(KilnError, match=r"short\.so: it is cut short"):
        scan(tmp_path / "short.so")


@pytest.mark.parametrize(
    ("path", "covered"),
    [
        ("vllm/_C.abi3.so", True),
        ("vllm/vllm_flash_attn/_fa3.so", True),
        ("kiln_kernels/_gemm.so", True),
        ("flashinfer/data/aot/sampling/sampling.so", True),
        ("torch/lib/libtorch_cuda.so", False),
        ("vllm/envs.py", False),
    ],
)
def test_which_files_are_covered(path, covered):
    assert covers(f"usr/lib/python3.12/site-packages/{path}") is covered


@pytest.mark.parametrize(
    ("arch", "kernels", "left_to_ptx"),
    [
        ("sm_90", ["hopper"], []),
        ("sm_100", ["only_10_0"], []),
        ("sm_103", ["any_10"], []),
        ("sm_120", [], ["any"]),
    ],
)
def test_the_audit_is_of_the_code_that_the_targets_gpu_loads(arch, kernels, left_to_ptx):
    built = {"sm_90a": "hopper", "sm_100": "any_10", "sm_100a": "only_10_0"}
    data = linked(
        fatbin(*(entry(key, cubin({name: b"1"})) for key, name in built.items()), ptx_entry(["any"]))
    )
    found = scan(io.BytesIO(data), arch)
    assert (list(found["kernels"]), list(found["needs_ptx"])) == (kernels, left_to_ptx)
    assert summary(inventory({"a.so": found}, arch))["gpu_code"]["arch"] == arch
