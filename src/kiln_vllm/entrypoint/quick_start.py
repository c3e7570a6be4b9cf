"""The variables under which a server with the `fast-start` patch starts sooner."""

from kiln.formats.flags import Flags
from kiln.formats.server_log import PRECOMPILING_PATCH
from kiln_vllm.facts import Facts


def defaults(image: Facts, asked: Flags) -> dict[str, str]:
    if PRECOMPILING_PATCH not in image.patches:
        return {}
    found = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    compilation = asked.get("compilation-config")
    # In this mode torch.compile only wraps single operators. It makes no kernel, but traces in requests.
    if isinstance(compilation, dict) and compilation.get("mode") == 0:
        found["TORCH_COMPILE_DISABLE"] = "1"
    return found
