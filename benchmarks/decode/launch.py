"""Start a server from its command, with the flags that make every arm's work the same."""

import json
import re
import shlex
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from functools import partial

from kiln.deploy.waiting import wait_until
from kiln.gate.measure.api import Api
from kiln.system import programs

BLOCK = 64
# How often GLM-5.2 keeps its first, second and third draft, from SemiAnalysisAI/InferenceX: with one, two and
# three drafts a step gains 1.84, 2.50 and 2.99 tokens.
ACCEPTANCE = [0.84, 0.66, 0.49]
DRAFTS = len(ACCEPTANCE)
CONTEXT = 196_608
# Room for what a trace's lengths may leave out: the tools, and the drafts' blocks.
SPARE = 4096
START_S, REQUEST_S, STOP_S = 1200, 600, 120


def commands(parser, arguments):
    """Each server's command by its name, from arguments of the form NAME=COMMAND."""
    found = dict(each.partition("=")[::2] for each in arguments)
    if len(found) < len(arguments) or not all(re.fullmatch(r"[\w.+-]+", name) for name in found):
        parser.error("give each arm a name of its own, of letters, digits and .+-_")
    for command in found.values():
        if not re.search(r"\{(vllm|sglang|port)\}", command):
            parser.error("each command needs {vllm}, {sglang} or {port}")
        try:
            shlex.split(command)
        except ValueError as error:
            parser.error(f"{command!r} is not a command: {error}")
    return found


def context_at(scale):
    return min(CONTEXT, round(CONTEXT * scale) + SPARE)


def room_for(agents):
    """A cache that holds every history, in tokens."""
    return sum(agent.tokens + SPARE for agent in agents)


def words(command, port, cache, context, agents):
    """`cache` and `context` are in tokens."""
    running = agents + 6
    vllm = f"""--host=127.0.0.1 --port={port} --tensor-parallel-size=1 --max-model-len={context}
        --max-num-seqs={running} --num-gpu-blocks-override={cache // BLOCK} --enable-prompt-tokens-details
        --speculative-config.rejection_sample_method=synthetic
        --speculative-config.synthetic_acceptance_rates={json.dumps(ACCEPTANCE, separators=(",", ":"))}"""
    sglang = f"""--host=127.0.0.1 --port={port} --context-length={context} --max-running-requests={running}
        --max-total-tokens={cache} --mem-fraction-static=0.92 --enable-cache-report --kv-cache-dtype=bfloat16
        --quantization=modelopt_fp4 --moe-runner-backend=marlin --disable-shared-experts-fusion
        --speculative-algorithm=EAGLE --speculative-num-steps={DRAFTS} --speculative-eagle-topk=1
        --speculative-num-draft-tokens={DRAFTS + 1} --reasoning-parser=glm45 --tool-call-parser=glm47"""
    for name, value in {"vllm": vllm, "sglang": sglang, "port": port, "cache": cache}.items():
        command = command.replace(f"{{{name}}}", str(value))
    return shlex.split(command)


@contextmanager
def started(command, log, **sizes):
    """The server's API, and a function that waits for a condition while the server lives."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        log.open("wb") as file,
        programs.started(words(command, port, **sizes), stdout=file, stderr=file, own_group=True) as server,
    ):
        try:
            wait = partial(
                wait_until, alive=lambda: server.poll() is None, seconds=START_S, longest_pause=0.1
            )
            yield Api(f"http://127.0.0.1:{port}", REQUEST_S), wait
        finally:
            # The next arm needs the GPU's memory, and to kill `docker run` would leave its container running.
            server.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                server.wait(STOP_S)
            programs.kill_group(server.pid)


@contextmanager
def serving(command, log, **sizes):
    with started(command, log, **sizes) as (api, wait):
        wait(lambda: api.health() == 200, what="/health")
        yield api
