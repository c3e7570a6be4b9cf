"""The real image: offline, read-only, and as a user id with no passwd entry."""

import json
import re
from pathlib import Path

import pytest

from tests.host.image.scripts import CONFINED, SITE_PACKAGES, last_json

ROOT = Path(__file__).parents[3]

DRIVER = {"libcuda.so.1", "libnvidia-ml.so.1"}
# Optional plugins, which GLM on one machine never loads. docs/operate/running.md lists what they are for.
OPTIONAL = re.compile(
    r"/torchcodec/|/numba/np/ufunc/(omp|tbb)pool|/nvshmem_(bootstrap|transport)_|/libcufile_rdma"
    r"|/libtk8|/_tkinter|/wish8"
)


@pytest.fixture(scope="module")
def inside(run_in_image):
    return lambda *command, options=(), **more: run_in_image(
        "default", *command, options=[*CONFINED, *options], **more
    )


@pytest.fixture(scope="module")
def record(image):
    return json.loads((image("default") / "record.json").read_text())


@pytest.fixture(scope="module")
def compiled(inside):
    options = ["--env=FLASHINFER_DISABLE_JIT=1", "--env=FLASHINFER_CUDA_ARCH_LIST=9.0a"]
    options += ["--env=CUTE_DSL_ARCH=sm_90a", "--env=CUTE_DSL_KEEP=cubin"]
    return last_json(inside("python3", "/checks/load_compiled.py", options=options))


def test_the_tools_are_on_the_path_and_compile(inside):
    script = """
        set -e
        ! getent passwd "$(id -u)" || exit 9
        for tool in python3 vllm cc c++ nvcc cuobjdump ninja kiln-doctor; do command -v $tool; done
        cat > answer.c <<'END'
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "answer", "forty-two"};
PyMODINIT_FUNC PyInit_answer(void) { return PyModule_Create(&module); }
END
        cc -shared -fPIC -I/usr/include/python3.12 answer.c -o answer.so
        python3 -c 'import answer; print(answer.__doc__)'
        echo '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }' > k.cu
        nvcc -gencode=arch=compute_90a,code=sm_90a -Xcompiler=-fPIC -c k.cu
        c++ -shared k.o -L$CUDA_HOME/lib64 -L$CUDA_HOME/lib64/stubs -lcudart -lcuda -o k.so
        cuobjdump --dump-sass k.so
    """
    output = inside("sh", "-c", script).stdout
    assert "forty-two" in output
    assert "code for sm_90a" in output


def test_deepgemms_indexer_kernel_compiles(inside):
    """DeepGEMM needs a GPU to choose its sizes, so these stand in for its choice."""
    script = f"""
        cat > k.cu <<'END'
#include <deep_gemm/impls/sm90_fp8_paged_mqa_logits.cuh>
using namespace deep_gemm;
void *k = (void *)&sm90_fp8_paged_mqa_logits<1, 32, 128, 64, true, false, 3, 3, 256, 128, 512, 1, float>;
END
        nvcc -std=c++20 --cubin --gpu-architecture=sm_90a --expt-relaxed-constexpr --expt-extended-lambda \\
            -I{SITE_PACKAGES}/vllm/third_party/deep_gemm/include k.cu
        cuobjdump --dump-sass k.cubin
    """
    assert "GMMA" in inside("sh", "-ec", script).stdout


def test_cutedsl_compiles(compiled):
    assert compiled["cutedsl"].startswith(b"\x7fELF".hex())


@pytest.mark.parametrize("name", ["sampling", "trtllm_comm"])
def test_flashinfer_loads_its_modules_with_its_jit_disabled(compiled, name):
    assert compiled["has_flashinfer"]
    assert compiled["flashinfer"][name]["loaded"]
    assert compiled["flashinfer"][name]["path"] == f"{SITE_PACKAGES}/flashinfer/data/aot/{name}/{name}.so"


@pytest.mark.parametrize("name", ["sampling", "trtllm_comm"])
def test_the_modules_were_compiled_as_flashinfer_would(compiled, record, name):
    theirs = compiled["flashinfer"][name]
    used = [source for source in theirs["sources"] if source != "trtllm_moe_allreduce_fusion.cu"]
    assert used == json.loads((ROOT / "nix/nvcc/flashinfer.json").read_text())[name]
    ours = {re.sub("src/", f"{SITE_PACKAGES}/", flag) for flag in record["compiler_flags"]["nvcc-flashinfer"]}
    assert ours - set(theirs["flags"]) == {f"-isystem={SITE_PACKAGES}/nvidia/cu13/include"}
    unused = {"--threads=1", "-isystem=$cuda_home/include", "-isystem=/usr/include/python3.12"}
    assert set(theirs["flags"]) - ours == unused


def test_flashinfer_compiles_any_other_module_into_the_cache(inside):
    script = (
        "from flashinfer.jit.quantization import gen_quantization_module as module\n"
        "print(hasattr(module().build_and_load(), 'packbits'), module().get_library_path())"
    )
    # The module is linked against the driver's stub, which stands in for the driver here.
    options = [
        "--env=FLASHINFER_CUDA_ARCH_LIST=9.0a",
        "--env=LD_PRELOAD=/usr/local/cuda/lib64/stubs/libcuda.so",
    ]
    output = inside("python3", "-c", script, options=options).stdout
    assert re.search(r"^True /cache/\w{16}/flashinfer/.*/quantization\.so$", output, re.M)


def test_vllm_never_asks_for_the_all_reduce_that_was_left_out(inside):
    names = "kMoE(Reduction|Finalize)|trtllm_moe_(finalize_)?allreduce"
    found = inside(
        "grep", "-rlE", "--include=*.py", names, f"{SITE_PACKAGES}/vllm", f"{SITE_PACKAGES}/flashinfer/comm"
    )
    assert "/flashinfer/comm/" in found.stdout
    assert "/vllm/" not in found.stdout


def test_marlins_operators_register(compiled):
    assert compiled["marlin"] == ["awq_marlin_repack", "gptq_marlin_repack", "moe_wna16_marlin_gemm"]


def test_triton_compiles_into_this_images_cache(compiled, inside):
    key = inside("cat", "/etc/kiln/image-id").stdout[:16]
    assert any(re.fullmatch(rf"/cache/{key}/triton/.*\.cubin", path) for path in compiled["triton"])


@pytest.mark.parametrize(
    "library", ["_marlin_sm90.so", "_moe_C_stable_libtorch.abi3.so", "_flashmla_C.abi3.so"]
)
def test_kiln_reads_the_same_code_as_cuobjdump(inside, record, library):
    path = f"{SITE_PACKAGES}/vllm/{library}"
    found = last_json(inside("python3", "/checks/ask_cuobjdump.py", path))
    assert found["kiln"] == found["cuobjdump"]
    (recorded,) = [each for each in record["gpu_code"]["libraries"] if each["path"] == path]
    assert recorded["machine_code"] == found["cuobjdump"]["machine_code"]
    assert recorded["kernels"] == len(found["cuobjdump"]["kernels"]) > 0


def test_every_library_finds_what_it_needs(inside):
    preloaded = [
        f"{SITE_PACKAGES}/{folder}" for folder in ("torch/lib", "tvm_ffi/lib", "triton/_C", "nvidia/nccl/lib")
    ]
    found = last_json(inside("python3", "/checks/unmet_needs.py", *preloaded))
    assert found["files"] > 500
    assert "libcuda.so.1" in found["unmet"], "a stub or compat library would shadow the host's driver"
    unmet = [(file, name) for name, files in found["unmet"].items() if name not in DRIVER for file in files]
    assert [(file, name) for file, name in unmet if not OPTIONAL.search(file)] == []


@pytest.mark.parametrize("before", [[], ["serve"], ["vllm", "serve"]])
def test_the_entry_point_gives_vllm_the_profile_then_the_users_flags(inside, record, tmp_path, before):
    echo = tmp_path / "vllm"
    echo.write_text(
        "#!/usr/bin/python3\nimport json, os, sys\nprint(json.dumps([os.getppid(), *sys.argv[1:]]))\n"
    )
    echo.chmod(0o755)
    options = [f"--volume={echo}:/usr/local/bin/vllm:ro"]
    user = ["--port", "1", "--host", "127.0.0.1"]
    done = inside(arguments=[*before, "org/model", *user], options=options)
    assert last_json(done) == [1, "serve", "org/model", *record["serve"]["args"], *user]
    assert "no NVIDIA driver" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "options", "status", "message"),
    [
        ([], [], 2, "name the model"),
        (["/model"], [], 2, "no readable model at /model"),
        (["/checks"], ["--env=VLLM_CACHE_ROOT=/usr/cache"], 1, "cannot write /usr/cache"),
        (["/checks"], ["--tmpfs=/c:noexec,mode=1777", "--env=TRITON_CACHE_DIR=/c"], 1, "mounted noexec"),
    ],
)
def test_the_entry_point_explains_a_bad_start(inside, arguments, options, status, message):
    done = inside(arguments=arguments, options=options, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1)
    assert message in done.stderr
