"""All that is wrong with a checkpoint, for the entry point and the doctor."""

import os
from collections.abc import Mapping
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats import switches
from kiln_vllm.checkpoint import folder, glm
from kiln_vllm.checkpoint.folder import Checkpoint
from kiln_vllm.checkpoint.serving import Serving

SKIP = "KILN_SKIP_MODEL_CHECK"
_SHOWN = 5


def faults(checkpoint: Checkpoint, serving: Serving) -> list[str]:
    found = checkpoint.faults
    is_glm = checkpoint.config.get("model_type") == glm.MODEL_TYPE
    if not found and is_glm and checkpoint.tensors and serving.obeys_config:
        try:
            found = list(glm.faults(checkpoint, serving))
        except TypeError as error:
            found = [f"a value in config.json has the wrong type: {error}"]
    hidden = len(found) - _SHOWN
    return found[:_SHOWN] + [f"and {hidden} more faults"] * (hidden > 0)


def require_servable(model: str, serving: Serving, environ: Mapping[str, str]) -> None:
    """Refuse in seconds what vLLM would refuse after reading the weights, or serve wrongly."""
    place = folder.locate(model, serving.flags.get("revision"), environ)
    # With downloads on, vLLM mends a snapshot that is not whole.
    may_download = environ.get("HF_HUB_OFFLINE") != "1" and place != Path(model)
    if place is None or may_download or switches.is_on(SKIP, environ) or not serving.reads_files:
        return
    if os.access(place / "params.json", os.F_OK):  # Mistral's layout, which has no config.json
        return
    if found := faults(folder.read(place), serving):
        lines = "".join(f"\n  {fault}" for fault in found)
        raise KilnError(f"{model} cannot be served:{lines}\nTo start vLLM regardless, set {SKIP}=1.")
