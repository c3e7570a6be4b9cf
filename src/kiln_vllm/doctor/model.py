"""Check a checkpoint from its config and headers, and estimate whether it fits."""

from collections.abc import Mapping

from kiln_vllm.checkpoint import folder, glm, memory, verdict
from kiln_vllm.checkpoint.folder import Checkpoint
from kiln_vllm.checkpoint.serving import Serving
from kiln_vllm.doctor.finding import Finding

_GIB = 2**30


def check(model: str, serving: Serving, environ: Mapping[str, str], gpu_bytes: int) -> Finding:
    place = folder.locate(model, serving.flags.get("revision"), environ)
    if place is None:
        detail = f"{model} is neither a folder that this user can reach nor in the Hugging Face cache"
        return Finding("fail", detail, "Mount it as for the server, as in `-v /srv/glm:/model:ro`.")
    checkpoint = folder.read(place)
    if found := verdict.faults(checkpoint, serving):
        return Finding("fail", "\n".join(found), "Mend the checkpoint, and run the doctor again.")
    if not checkpoint.tensors:
        return Finding("skip", f"{place} has no safetensors, and only those can be checked")
    fit = _fit(checkpoint, serving, gpu_bytes)
    doubt = _doubt(checkpoint, serving)
    return doubt if doubt and fit.status == "ok" else fit


def _fit(checkpoint: Checkpoint, serving: Serving, gpu_bytes: int) -> Finding:
    needs = memory.estimate(checkpoint, serving)
    try:
        usable = gpu_bytes * float(serving.flags.get("gpu-memory-utilization") or 1)
    except ValueError:
        return Finding("fail", "--gpu-memory-utilization is not a number", "Give a share, such as 0.95.")
    detail = f"the weights take {needs.weight_bytes / _GIB:.1f} of each GPU's {usable / _GIB:.0f} GiB"
    if needs.weight_bytes > usable:
        return Finding("fail", detail, "Use more GPUs (-tp), or a smaller checkpoint.")
    tokens = needs.tokens(usable)
    if tokens is None:
        return Finding("ok", f"the files are whole, and {detail}")
    detail += f", which leaves about {tokens // 1000:,}k tokens of cache"
    longest = checkpoint.config.get("max_position_embeddings")
    context = serving.flags.get("max-model-len")
    if context != "auto":
        context = serving.flags.number("max-model-len", longest if isinstance(longest, int) else 0)
        if tokens < context:
            mend = "This is an estimate. If vLLM agrees, lower --max-model-len or use more GPUs."
            return Finding("warn", f"{detail}, where one request may need {context:,}", mend)
    return Finding("ok", f"the files are whole, and {detail}")


def _doubt(checkpoint: Checkpoint, serving: Serving) -> Finding | None:
    names = {path.name for path in checkpoint.folder.iterdir()}
    if not serving.flags.get("tokenizer") and not names & {"tokenizer.json", "tokenizer.model", "vocab.json"}:
        return Finding("warn", f"{checkpoint.folder} has no tokenizer", "Download tokenizer.json too.")
    if checkpoint.config.get("model_type") != glm.MODEL_TYPE:
        return None
    if not serving.flags.get("chat-template") and "chat_template.jinja" not in names:
        detail = f"{checkpoint.folder} has no chat_template.jinja, where GLM-5.2 keeps its chat template"
        return Finding("warn", detail, "Download it too: `--include '*.json'` leaves it out.")
    if not glm.is_tested(checkpoint):
        method = checkpoint.quantization.get("quant_algo") or checkpoint.quantization.get("quant_method")
        detail = f"kiln has not served a GLM whose quantization is {method!r:.60}"
        return Finding("warn", detail, "Put it through `kiln gate` before you rely on it.")
    return None
