"""An executor for `vllm serve` that needs no GPU. The server, the engine and the scheduler stay real.

It writes one token after another, and ends each reply once its model's folder has a file named `ENDING`.
"""

import time
from concurrent.futures import Future
from pathlib import Path

from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput

WORD, END = 100, 101
ENDING = "ending"
ANSWERS = {
    "get_kv_cache_layer_configs": [{}],
    "get_supported_kv_cache_layouts": [["LBNHC"]],
    "get_supported_tasks": [("generate",)],
    "compile_or_warm_up_model": [],
}


class Paced(Executor):
    def _init_executor(self):
        pass

    def check_health(self):
        pass

    def collective_rpc(self, method, *args, **kwargs):
        return ANSWERS.get(method, [None])

    def execute_model(self, scheduler_output, non_block=False):
        time.sleep(0.02)
        names = list(scheduler_output.num_scheduled_tokens)
        token = END if Path(self.model_config.model, ENDING).exists() else WORD
        output = ModelRunnerOutput(req_ids=names, sampled_token_ids=[[token] for _ in names])
        future = Future()
        future.set_result(output)
        return future if non_block else output
