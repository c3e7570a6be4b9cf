import os
from typing import Any

from kiln_vllm.entrypoint import standby
from kiln_vllm.upstream import AsyncLLM, cached_tokenizer_from_config


class Client(AsyncLLM):
    def __init__(self, vllm_config: Any, *args: Any, **options: Any) -> None:
        """This is the last step before vLLM starts the engine, whose ranks take the GPUs."""
        if standby.is_held(os.environ):
            model = vllm_config.model_config
            cached_tokenizer_from_config(model)
            standby.wait(model.model, model.revision, os.environ)
        super().__init__(vllm_config, *args, **options)
