"""kiln-doctor in the real image, with a stand-in for the host's driver."""

import json

import pytest

from tests.host.image.scripts import CONFINED, SITE_PACKAGES, last_json

GKE = "/usr/local/nvidia/lib64"
COMPAT = "VLLM_ENABLE_CUDA_COMPATIBILITY"
SHARED_MEMORY = "--tmpfs=/dev/shm:size=2g,mode=1777"


@pytest.fixture(scope="module")
def driver_in(run_in_image, tmp_path_factory):
    """driver_in(folder) is the mounts that put the stand-in there, file by file as CDI does."""
    folder = tmp_path_factory.mktemp("driver")
    folder.chmod(0o777)
    script = "for n in libcuda.so.1 libnvidia-ml.so.1; do cc -shared -fPIC -Wl,-soname,$n $0 -o /out/$n; done"
    options = [*CONFINED, f"--volume={folder}:/out"]
    run_in_image("default", "sh", "-ec", script, "/checks/stand_in_driver.c", options=options)
    return lambda place: [f"--volume={file}:{place}/{file.name}:ro" for file in folder.iterdir()]


@pytest.fixture(scope="module")
def doctor(run_in_image):
    def run(*options, flags=()):
        arguments = ["kiln-doctor", "--json", *flags]
        done = run_in_image("default", arguments=arguments, options=[*CONFINED, *options], check=False)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["ok"] else 1)
        return report["checks"]

    return run


@pytest.fixture(scope="module")
def hardware(run_in_image):
    """The driver, GPU and link checks alone, which take no time."""
    script = (
        "import json; from kiln_vllm.doctor.hardware import check\n"
        "oldest = json.load(open('/etc/kiln/gpu-code.json'))['gpu_code']['oldest_driver']\n"
        "print(json.dumps({name: vars(finding) for name, finding in check(oldest, 4)}))"
    )
    return lambda *options: last_json(
        run_in_image("default", "python3", "-c", script, options=[*CONFINED, *options])
    )


def test_a_sound_host_passes_every_check(doctor, driver_in, image):
    record = image("default") / "record.json"
    options = [*driver_in(GKE), SHARED_MEMORY, f"--volume={record}:/record.json:ro"]
    checks = doctor(*options, flags=["--record", "/record.json"])
    names = ["driver", "gpus", "nvlink", "shared-memory", "caches", "toolchain"]
    names += ["marlin", "precompiled", "features"]
    assert {name: check["status"] for name, check in checks.items()} == dict.fromkeys(names, "ok")
    assert json.loads(record.read_text())["marlin"]["sha256"] in checks["marlin"]["detail"]


@pytest.mark.parametrize("folder", [GKE, "/usr/local/nvidia/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib64"])
def test_the_driver_is_found_in_each_folder(run_in_image, driver_in, folder):
    """By the loader, by Triton, and by ldconfig if the runtime runs it."""
    script = """
        python3 -c 'from kiln_vllm.doctor.nvidia import Driver, Nvml; Nvml(); print(Driver().path())'
        python3 -c 'from triton.backends.nvidia.driver import libcuda_dirs; print(*libcuda_dirs())'
        ldconfig -X -C /tmp/cache && ldconfig -C /tmp/cache -p | sed -n 's/.*libcuda[.]so.* => //p'
    """
    done = run_in_image("default", "sh", "-ec", script, options=[*CONFINED, *driver_in(folder)])
    assert done.stdout.split() == [f"{folder}/libcuda.so.1", folder, f"{folder}/libcuda.so.1"]


@pytest.mark.parametrize(
    ("setting", "check", "status", "detail", "mend"),
    [
        ("VERSION=12080", "driver", "fail", "supports CUDA 12.8, and the image needs 13.0", "580.65.06"),
        ("VERSION=12020", "driver", "fail", "supports CUDA 12.2", f"{COMPAT}=1"),
        ("INIT_ERROR=802", "driver", "fail", "fabric is not ready", "nvidia-fabricmanager"),
        ("INIT_ERROR=999", "driver", "fail", "cuInit returned error 999", "nvidia-smi"),
        ("GPUS=2", "gpus", "fail", "4 GPUs are needed, and the container has 2", "--gpus all"),
        ("MAJOR=8", "gpus", "fail", "compute capability 8.0", "H200"),
        ("NVML_ERROR=9", "gpus", "fail", "NVML does not answer", "utility"),
        ("FREE_PERCENT=40", "gpus", "warn", "only 40% of GPU 0", "Stop"),
        ("UNLINKED_GPU=3", "nvlink", "fail", "GPUs 0-3, 1-3, 2-3", "topo"),
    ],
)
def test_each_hardware_fault_is_named_with_its_mend(
    hardware, driver_in, setting, check, status, detail, mend
):
    found = hardware(*driver_in(GKE), f"--env=STAND_IN_{setting}")[check]
    assert found["status"] == status
    assert detail in found["detail"]
    assert mend in found["mend"]


def test_a_compat_library_is_a_warning(hardware, driver_in):
    found = hardware(*driver_in("/opt/compat"), "--env=LD_LIBRARY_PATH=/opt/compat")["driver"]
    assert (found["status"], "compat library" in found["detail"]) == ("warn", True)


@pytest.mark.parametrize(
    ("version", "switch", "shadowed"),
    [
        (12020, "1", True),
        (12090, "true", True),
        (12080, "0", False),
        (12010, "1", False),
        (13000, "1", False),
        (13050, "1", False),
    ],
)
def test_forward_compatibility_is_an_opt_in_for_old_drivers_alone(
    run_in_image, driver_in, version, switch, shadowed
):
    """These are NVIDIA's real libraries, which say their version with no GPU."""
    script = "from kiln_vllm.doctor.nvidia import Driver as D; print(D().path(), D().cuda_version()[0])"
    options = [*CONFINED, *driver_in(GKE), f"--env=STAND_IN_VERSION={version}", f"--env={COMPAT}={switch}"]
    path, major = run_in_image("default", arguments=["python3", "-c", script], options=options).stdout.split()
    assert (path.startswith("/usr/cuda-compat/"), int(major)) == (
        shadowed,
        13 if shadowed else version // 1000,
    )


def test_an_old_driver_is_refused_at_once_with_the_way_in(run_in_image, driver_in):
    options = [*CONFINED, *driver_in(GKE), "--env=STAND_IN_VERSION=12040"]
    done = run_in_image("default", arguments=["org/model"], options=options, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "supports CUDA 12.4" in done.stderr
    assert f"{COMPAT}=1" in done.stderr


def test_the_doctor_opts_in_when_it_is_started_without_the_entry_point(run_in_image, driver_in):
    options = [*CONFINED, *driver_in(GKE), "--env=STAND_IN_VERSION=12040", f"--env={COMPAT}=1"]
    done = run_in_image("default", "kiln-doctor", "--json", options=options, check=False)
    assert json.loads(done.stdout)["checks"]["driver"]["detail"].startswith("/usr/cuda-compat/libcuda.so")


def test_the_doctor_takes_the_servers_arguments(doctor, driver_in):
    checks = doctor(*driver_in(GKE), flags=["/checks", "-dp", "2", "--max-model-len=64k"])
    assert "8 GPUs are needed" in checks["gpus"]["detail"]
    assert "/checks/config.json" in checks["model"]["detail"]


def test_one_run_names_every_fault(doctor, built, tmp_path):
    changed = bytearray(built("default", "gpu.marlin").read_bytes())
    changed[len(changed) // 2] ^= 1  # nearly all of the file is instructions
    (tmp_path / "changed.so").write_bytes(changed)
    checks = doctor(
        f"--volume={tmp_path}/changed.so:{SITE_PACKAGES}/vllm/_marlin_sm90.so:ro",
        "--tmpfs=/dev/shm:size=64m,mode=1777",
        "--env=TRITON_CACHE_DIR=/cache/triton",
        "--env=CUDA_HOME=/nowhere",
    )
    expected = {
        "driver": ("fail", "no NVIDIA driver loads"),
        "gpus": ("skip", "needs the driver"),
        "shared-memory": ("fail", "64 MiB free"),
        "caches": ("warn", "TRITON_CACHE_DIR may be shared"),
        "toolchain": ("fail", "/nowhere/bin/nvcc"),
        "marlin": ("fail", "and the record has"),
    }
    for name, (status, detail) in expected.items():
        assert (checks[name]["status"], detail in checks[name]["detail"]) == (status, True), checks[name]


def test_a_file_that_is_no_record_is_refused(run_in_image):
    done = run_in_image("default", "kiln-doctor", "--record", "/etc/kiln/profile.json", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("kiln-doctor: /etc/kiln/profile.json does not describe Marlin")
