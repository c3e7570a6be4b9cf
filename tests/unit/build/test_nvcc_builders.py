import io
import sys
import tarfile
import zipfile

import pytest

from kiln.build.nvcc import marlin_sources, unpack
from kiln.errors import KilnError

GENERATOR = """
import pathlib, sys
QUANT_CONFIGS = [{"b_type": "kU4"}, {"b_type": "kFE2M1f"}, {"a_type": ["kBFloat16"], "b_type": "kFE2M1f"}]
SELECTOR = pathlib.Path(sys.argv[2], "kernel_selector.h")
def generate_new_kernels():
    SELECTOR.write_text(" ".join(c["a_type"][0] + c["b_type"] for c in QUANT_CONFIGS))
"""
SOURCES = {
    "quantization/marlin/generate_kernels.py": GENERATOR,
    "moe/marlin_moe_wna16/ops.cu": "",
    "attention/other.cu": "",
    "torch_bindings.cpp": 'ops.def("gptq_marlin_repack(int a)"); ops.def(\n"awq_marlin_repack(int "\n"b)");',
    "moe/torch_bindings.cpp": 'm.def("moe_wna16_marlin_gemm(int c)"); m.def("other()");',
}


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(types, sources=SOURCES):
        with tarfile.open(tmp_path / "sdist.tar", "w") as archive:
            for name, text in sources.items():
                member = tarfile.TarInfo(f"vllm-1/csrc/{name}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        marlin_sources.build(
            {"sdist": tmp_path / "sdist.tar", "types": types, "jinja": "none"}, tmp_path / "out"
        )
        return tmp_path / "out"

    return run


def test_only_the_chosen_types_are_generated_and_the_rest_refused(prepare):
    out = prepare(["bfloat16_fe2m1f"])
    selector = (out / "moe/marlin_moe_wna16/kernel_selector.h").read_text()
    assert selector.startswith("STD_TORCH_CHECK((a_type == vllm::kBFloat16 && b_type == vllm::kFE2M1f),")
    assert selector.endswith("\nkBFloat16kFE2M1f kBFloat16kFE2M1f")
    schemas = (out / "schemas.cpp").read_text()
    assert 'm.def("awq_marlin_repack(int "\n"b)");' in schemas
    assert "other" not in schemas
    assert not (out / "attention").exists()


@pytest.mark.parametrize(("types", "named"), [(["nvfp4"], "nvfp4"), ([], "an empty list")])
def test_an_unknown_type_lists_the_known_ones(prepare, types, named):
    with pytest.raises(KilnError, match=f"holds {named}; choose from bfloat16_fe2m1f, bfloat16_u4, float16_"):
        prepare(types)


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        ("quantization/marlin/generate_kernels.py", "has moved upstream"),
        ("moe/torch_bindings.cpp", "no longer"),
    ],
)
def test_a_change_upstream_is_named(prepare, gone, message):
    with pytest.raises(KilnError, match=message):
        prepare(["bfloat16_u4"], {name: text for name, text in SOURCES.items() if name != gone})


def test_unpack_takes_the_named_folders_and_misses_none(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        wheel.writestr("a/include/a.h", "header")
        wheel.writestr("a/lib/a.so", "library")
    unpack.unpack([tmp_path / "a.whl"], ["a/include/"], tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").rglob("*.*")] == ["a.h"]
    with pytest.raises(KilnError, match="no longer hold a/bin/"):
        unpack.unpack([tmp_path / "a.whl"], ["a/include/", "a/bin/"], tmp_path / "out")
