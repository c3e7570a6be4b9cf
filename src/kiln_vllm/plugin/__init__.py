"""kiln's plugin for vLLM. It finds the image's features, and hands vLLM the classes that they extend.

vLLM only logs a plugin that fails to import, and serves without it. So this module imports nothing.
"""

NAME = "kiln"


def register() -> None:
    """vLLM calls this once in each of its processes."""
    from kiln_vllm.plugin import extension_points

    extension_points.register_all()
