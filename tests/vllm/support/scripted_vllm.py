"""vLLM's real HTTP application, over an engine that writes what a test tells it to."""

import asyncio
import json

from fastapi.testclient import TestClient
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers import renderer_from_config
from vllm.sampling_params import RequestOutputKind

from kiln_vllm.plugin import classes
from tests.vllm.support.glm_in_vllm import PROFILES, engine_config, parse_args


class ScriptedEngine:
    errored = False
    tokens_a_step = 4

    def __init__(self, config):
        self.vllm_config = config
        self.model_config = config.model_config
        self.renderer = renderer_from_config(config)
        self.input_processor = classes.InputProcessor(config, self.renderer)
        self.tokenizer = self.renderer.tokenizer
        self.script = ""
        self.prompt = self.sampling_params = None

    def check_admission(self, *args, **kwargs):
        return None

    async def is_tracing_enabled(self):
        return False

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    async def generate(self, prompt, sampling_params, request_id, *args, **kwargs):
        self.input_processor.process_inputs(request_id, prompt, sampling_params, ("generate",))
        self.prompt, self.sampling_params = prompt, sampling_params
        stop = next((stop for stop in sampling_params.stop if stop in self.script), None)
        text = self.script.partition(stop)[0] if stop else self.script
        # As in vLLM, the tokens that end the turn are among the IDs but not in the text.
        written = self.encode(text)[: sampling_params.max_tokens]
        ids = written + self.encode(stop or "<|observation|>")
        reason = "length" if len(ids) > sampling_params.max_tokens else "stop"
        ids = ids[: sampling_params.max_tokens]
        step = self.tokens_a_step if sampling_params.output_kind == RequestOutputKind.DELTA else len(ids)
        for start in range(0, len(ids), step):
            chunk, last = ids[start : start + step], start + step >= len(ids)
            words = self.tokenizer.decode(written[start : start + step], skip_special_tokens=True)
            output = CompletionOutput(0, words, chunk, None, None)
            if last:
                output.finish_reason = reason
                output.stop_reason = (stop or ids[-1]) if reason == "stop" else None
            yield RequestOutput(request_id, None, prompt["prompt_token_ids"], None, [output], last)


class Server:
    def __init__(self, model, *flags):
        config = engine_config(model, *flags)
        args = parse_args(model, [*PROFILES["control"]["args"], "--served-model-name=glm", *flags])
        args.structured_outputs_config = config.structured_outputs_config
        self.engine = ScriptedEngine(config)
        app = build_app(args, ("generate",), config.model_config)
        asyncio.run(init_app_state(self.engine, app.state, args, ("generate",)))
        self.client = TestClient(app)

    def post(self, path, script="", **body):
        self.engine.script = script
        return self.client.post(f"/v1/{path}", json={"model": "glm", **body})

    def whole(self, path, script="", **body):
        response = self.post(path, script, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, script="", **body):
        response = self.post(path, script, stream=True, **body)
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
