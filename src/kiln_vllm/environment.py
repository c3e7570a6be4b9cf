"""The image's environment. It is in the image's configuration, so `docker exec` gets it too."""

# As process 1, tini passes signals on from the first instant and reaps orphans.
ENTRYPOINT = ("/usr/bin/tini", "--", "python3", "-m", "kiln_vllm.entrypoint.serve")

CUDA = (13, 0)
CUDA_HOME = "/usr/local/cuda"
CACHE = "/cache"

# GKE mounts the first two and never runs ldconfig. NVIDIA's toolkit and CDI use the others, and
# cannot always rewrite the loader's cache on a read-only root.
DRIVER_FOLDERS = (
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib64",
)

LIBRARY_FOLDERS = (*DRIVER_FOLDERS, f"{CUDA_HOME}/lib64")

# Most of these would follow HOME anyway. They are named because sites override HOME.
_CACHES = {
    "HOME": "home",
    "XDG_CACHE_HOME": "xdg",
    "CUDA_CACHE_PATH": "driver",
    "CUTE_DSL_CACHE_DIR": "cutedsl",
    "DG_JIT_CACHE_DIR": "deepgemm",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash-attention",
    "HF_MODULES_CACHE": "transformers-modules",
    "HUMMING_CACHE_DIR": "humming",
    "HUMMING_TMP_DIR": "humming-tmp",
    "NUMBA_CACHE_DIR": "numba",
    "QUACK_CACHE_DIR": "quack",
    "TILELANG_CACHE_DIR": "tilelang",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "torch-extensions",
    "TRITON_CACHE_DIR": "triton",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "VLLM_CACHE_ROOT": "vllm",
}


def cache_key(image_id: str) -> str:
    return image_id.strip().removeprefix("sha256:")[:16]


def cache_environment(image_id: str) -> dict[str, str]:
    """Each image compiles into a folder of its own, so a rollback never loads another's code."""
    return {name: f"{CACHE}/{cache_key(image_id)}/{folder}" for name, folder in _CACHES.items()}


def image_environment(image_id: str) -> dict[str, str]:
    return {
        "PATH": f"/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin:{CUDA_HOME}/bin:/usr/local/nvidia/bin",
        "LD_LIBRARY_PATH": ":".join(LIBRARY_FOLDERS),
        "CUDA_HOME": CUDA_HOME,
        # Under `docker run --init` tini would warn that it is not process 1, though that one reaps as well.
        "TINI_VERBOSITY": "0",
        "LANG": "C.UTF-8",
        # torch and CuTeDSL ask for the user's name, and a cluster's user id has no passwd entry.
        "USER": "kiln",
        "NVIDIA_VISIBLE_DEVICES": "all",
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
        # Either will do. On an older driver the container must start, to offer forward compatibility.
        "NVIDIA_REQUIRE_CUDA": f"cuda>={CUDA[0]}.{CUDA[1]} driver>=535",
        # Weights hold no compiled code, so all images share them.
        "HF_HOME": f"{CACHE}/huggingface",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        **cache_environment(image_id),
    }
