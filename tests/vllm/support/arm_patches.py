"""tests/vllm runs on the default arm's vLLM, which lacks the patches that only one arm has."""

import inspect


def is_applied(module, callee):
    """Whether vLLM's module calls ours. If not, a test makes the patch's one call itself."""
    return f"from {callee.__name__} import" in inspect.getsource(module)
