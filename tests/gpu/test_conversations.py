"""Ten agents talk through the chat API, with tools and too small a cache, on one rank and on four."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from string import ascii_lowercase
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from kiln.formats import server_log
from kiln.gate.measure.traces.lengths import traces
from kiln_vllm import facts
from kiln_vllm.selftest import numbers
from kiln_vllm.selftest.answers import CHAT, WEATHER, fits_schema
from tests.gpu.support.gpu_server import distance, next_token, serve, small_glm, strict

pytestmark = pytest.mark.skipif(
    "KILN_GRAPH_ATTENTION" not in facts.read().env, reason="needs the default arm"
)

# Tokens of each turn's prompt and reply.
AGENTS = [[(turn.prompt, turn.reply) for turn in trace[:3]] for trace in traces()[:10]]
# The cache just holds the first prompts of so many agents, so their replies overflow it.
FIRST, BLOCK, CALL = 6, 64, 12


class Agent:
    def __init__(self, number, turns, tokenizer):
        self.salt, self.turns, self.tokenizer = f"agent {number}", turns, tokenizer
        self.draw, self.replies = random.Random(number), []
        self.messages = []
        self.add({"role": "user"}, turns[0][0])

    def length(self):
        """Of the next prompt. The template takes a call's arguments parsed, so calls are counted apart."""
        plain = [{key: each[key] for key in each.keys() - {"tool_calls"}} for each in self.messages]
        text = self.tokenizer.apply_chat_template(
            plain, [WEATHER], add_generation_prompt=True, tokenize=False
        )
        return len(self.tokenizer.encode(text)) + CALL * len(self.replies)

    def add(self, message, total):
        """With as much text as brings the prompt to `total` tokens. Each word is two."""
        self.messages.append(message | {"content": ""})
        count = max(1, (total - self.length()) // 2)
        self.messages[-1]["content"] = "".join(
            " " + "".join(self.draw.choices(ascii_lowercase, k=3)) for _ in range(count)
        )

    def converse(self, server, begin, answered):
        begin.wait()
        for prompt, reply in self.turns:
            if self.replies:
                said = self.replies[-1]["choices"][0]["message"]
                turn = {"role": "assistant", "content": "", "reasoning_content": said["reasoning"]}
                self.messages.append(turn | {"tool_calls": said["tool_calls"]})
                self.add({"role": "tool", "tool_call_id": said["tool_calls"][0]["id"]}, prompt)
            options = {"tools": [WEATHER], "tool_choice": "required", "cache_salt": self.salt}
            options |= {"thinking_token_budget": reply - CALL, "max_tokens": reply + 300}
            options |= {"logprobs": True, "top_logprobs": 20, "return_tokens_as_token_ids": True}
            try:
                self.replies.append(
                    server.post(CHAT, messages=self.messages, return_token_ids=True, **options)
                )
            finally:
                answered.set()


def from_alone(server, agent):
    """The distance of each turn's middle token and its last from the same prompt's on an idle server."""
    for reply in agent.replies:
        [choice] = reply["choices"]
        for place in (len(choice["token_ids"]) // 2, len(choice["token_ids"]) - 1):
            ours = {
                each["token"]: each["logprob"]
                for each in choice["logprobs"]["content"][place]["top_logprobs"]
            }
            prompt = reply["prompt_token_ids"] + choice["token_ids"][:place]
            yield distance(ours, next_token(server, prompt, f"{agent.salt} alone")[0])


def own_noise(server, agent, count):
    """How far an idle server lies from itself: a prompt in two pieces and then decoded, against it whole."""
    prompt, salt = agent.replies[-1]["prompt_token_ids"], f"{agent.salt} in pieces"
    next_token(server, prompt[:-500], salt)
    options = {"logprobs": 20, "return_tokens_as_token_ids": True, "return_token_ids": True}
    reply = server.post("/v1/completions", prompt=prompt, max_tokens=count + 1, cache_salt=salt, **options)
    [choice] = reply["choices"]
    for place in range(1, count + 1):
        again, _ = next_token(server, prompt + choice["token_ids"][:place], f"{agent.salt} alone")
        yield distance(choice["logprobs"]["top_logprobs"][place], again)


@pytest.fixture(scope="module", params=[1, 4])
def played(request, tmp_path_factory):
    ranks, folder = request.param, tmp_path_factory.mktemp("conversations")
    lengths, spare, args = AGENTS, 48, []
    if ranks > 1:  # on one GPU they make six steps a second
        lengths = [[(prompt // 24, min(reply, 80)) for prompt, reply in turns[:2]] for turns in AGENTS]
        spare, args = 16, ["--max-model-len=8192"]
    tokenizer = AutoTokenizer.from_pretrained(small_glm(ranks))
    agents = [Agent(number, turns, tokenizer) for number, turns in enumerate(lengths)]
    blocks = 1 + sum((agent.length() + spare) // BLOCK + 1 for agent in agents[:FIRST])
    args.append(f"--num-gpu-blocks-override={blocks}")
    with serve(small_glm(ranks), folder / "server.log", args, strict(folder), ranks) as server:
        now, answered = threading.Event(), threading.Event()
        now.set()
        with ThreadPoolExecutor(len(agents)) as pool:
            begins = [now] * FIRST + [answered] * (len(agents) - FIRST)
            list(pool.map(lambda agent, begin: agent.converse(server, begin, answered), agents, begins))
        found = SimpleNamespace(
            agents=agents, preemptions=server.counter("num_preemptions"), errors=[], noise=[]
        )
        for agent in agents:
            found.errors += from_alone(server, agent)
            found.noise += own_noise(server, agent, 6 if ranks == 1 else 4)
        found.log = server.log()
    return found


def test_every_turn_ends_in_a_call_though_some_were_preempted(played, record_property):
    record_property("preemptions", played.preemptions)
    assert played.preemptions > 0
    for agent in played.agents:
        for (prompt, _), reply in zip(agent.turns, agent.replies, strict=True):
            [choice] = reply["choices"]
            # A random reply has more tokens when it is read again as text.
            assert -50 < reply["usage"]["prompt_tokens"] - prompt < 400 + 0.04 * prompt
            assert choice["finish_reason"] == "tool_calls"
            assert all(fits_schema(**call["function"]) for call in choice["message"]["tool_calls"])


def test_nothing_compiles_or_fails(played):
    assert server_log.COMPILING not in played.log
    assert server_log.faults(played.log) == []


def test_log_probabilities_lie_within_the_noise_of_the_same_prompt_alone(played, record_property):
    error, noise = numbers.rms(played.errors), numbers.rms(played.noise)
    record_property("rms", {"error": error, "noise": noise, "worst": max(played.errors)})
    assert error < 1.5 * noise < 0.4
