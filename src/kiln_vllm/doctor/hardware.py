"""Checks of the driver, the GPUs and the links between them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from kiln.formats.target import IMPLIED, Target
from kiln_vllm.doctor.finding import Finding
from kiln_vllm.doctor.nvidia import CallError, Driver, Gpu, Nvml
from kiln_vllm.entrypoint import compat

_GIVE_GPUS = (
    "Start the container with GPUs: `--gpus all` (Docker), `--device nvidia.com/gpu=all` (CDI), "
    "or an nvidia.com/gpu limit (Kubernetes)."
)
_REMOVE_STUB = "Take the stubs or compat folder out of LD_LIBRARY_PATH, so that the host's driver is loaded."
_START_ERRORS = {
    34: ("it is a link stub, not a driver", _REMOVE_STUB),
    100: ("it sees no GPU", f"{_GIVE_GPUS} Check CUDA_VISIBLE_DEVICES too."),
    802: (
        "the NVLink fabric is not ready",
        "Start nvidia-fabricmanager on the host, in the driver's version.",
    ),
    803: (
        "it does not match the host's kernel module",
        "Reboot the host after a driver upgrade, and regenerate its CDI file (`nvidia-ctk cdi generate`).",
    ),
}
_NOT_COMPATIBLE = (
    "forward compatibility does not cover this host's driver or GPU",
    f"It is for data-centre GPUs and some driver branches. Upgrade the driver, and unset {compat.SWITCH}.",
)
# vLLM refuses to start with less free than it is told to use, which is about this share by default.
_FREE_SHARE = 0.92


def check(
    oldest: Mapping[str, str], wanted: int, target: Target = IMPLIED, needs_nvlink: bool = True
) -> Iterator[tuple[str, Finding]]:
    finding, gpus = _driver(oldest)
    yield "driver", finding
    if gpus is None:
        yield "gpus", Finding("skip", "needs the driver")
        yield "nvlink", Finding("skip", "needs the driver")
    else:
        yield "gpus", _gpus(gpus, wanted, target)
        yield "nvlink", _nvlink(gpus[:wanted], wanted, needs_nvlink)


def memory() -> int | None:
    """Of the first GPU, in bytes."""
    try:
        driver = Driver()
        driver.start()
        return Nvml().memory(driver.gpus()[0])[0]
    except (OSError, CallError, IndexError):
        return None


def _driver(oldest: Mapping[str, str]) -> tuple[Finding, list[Gpu] | None]:
    try:
        driver = Driver()
    except OSError as error:
        return Finding("fail", f"no NVIDIA driver loads: {error}", _GIVE_GPUS), None
    path = driver.path()
    is_ours = Path(path).is_relative_to(compat.FOLDER)
    try:
        version = driver.cuda_version()
        detail = f"{path} supports CUDA {version[0]}.{version[1]}"
        if version < tuple(map(int, oldest["cuda"].split("."))):
            mend = compat.mend(version, f"Upgrade the host's driver to {oldest['version']} or later.")
            return Finding("fail", f"{detail}, and the image needs {oldest['cuda']}", mend), None
        driver.start()
        gpus = driver.gpus()
    except CallError as error:
        cause, mend = _START_ERRORS.get(error.code, (str(error), "Run nvidia-smi and dmesg on the host."))
        if is_ours and error.code in (803, 804):
            cause, mend = _NOT_COMPATIBLE
        return Finding("fail", f"{path} does not start: {cause}", mend), None
    if is_ours:
        mend = (
            f"Run kiln-selftest before relying on it, or upgrade the driver to {oldest['version']} or later."
        )
        return Finding("warn", f"{detail}, through forward compatibility", mend), gpus
    if "compat" in Path(path).parts:
        return Finding("warn", f"{detail}, but it is a compat library", _REMOVE_STUB), gpus
    return Finding("ok", detail), gpus


def _gpus(gpus: list[Gpu], wanted: int, target: Target) -> Finding:
    if len(gpus) < wanted:
        mend = f"{_GIVE_GPUS} To serve on fewer, give --tensor-parallel-size to the server and the doctor."
        return Finding("fail", f"{wanted} GPUs are needed, and the container has {len(gpus)}", mend)
    major, minor = divmod(target.capability, 10)
    for index, gpu in enumerate(gpus[:wanted]):
        if gpu.capability != (major, minor):
            detail = (
                f"GPU {index} ({gpu.name}) has compute capability {gpu.capability[0]}.{gpu.capability[1]}"
            )
            mend = f"The image is built for {major}.{minor} ({target.gpu}). Use such GPUs, or another target."
            return Finding("fail", detail, mend)
    try:
        nvml = Nvml()
        shares = [nvml.free_share(gpu) for gpu in gpus[:wanted]]
    except (OSError, CallError) as error:
        mend = "Keep `utility` in NVIDIA_DRIVER_CAPABILITIES: vLLM finds GPUs through NVML."
        return Finding("fail", f"NVML does not answer: {error}", mend)
    if min(shares) < _FREE_SHARE:
        detail = f"only {min(shares):.0%} of GPU {shares.index(min(shares))}'s memory is free"
        return Finding("warn", detail, "Stop what is using it before the server starts; nvidia-smi lists it.")
    return Finding("ok", f"{wanted} x {', '.join(sorted({gpu.name for gpu in gpus[:wanted]}))}")


def _nvlink(gpus: list[Gpu], wanted: int, needed: bool) -> Finding:
    if len(gpus) < 2:
        return Finding("skip", "one GPU needs no link" if wanted == 1 else "needs the GPUs")
    mend = "Choose GPUs that `nvidia-smi topo -m` joins by NV#. The fused all-reduce needs every pair joined."
    try:
        unlinked = Nvml().unlinked_pairs(gpus)
    except (OSError, CallError) as error:
        return Finding("fail", f"NVML does not answer: {error}", mend)
    if unlinked:
        pairs = ", ".join(f"{i}-{j}" for i, j in unlinked)
        return Finding("fail" if needed else "warn", f"no NVLink joins GPUs {pairs}", mend)
    return Finding("ok", f"every pair of the {len(gpus)} GPUs is joined")
