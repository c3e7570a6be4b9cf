"""A generic-hopper image serves a real model that is not GLM. REAL_MODEL names its folder."""

import os
from pathlib import Path

import pytest

from kiln.formats import server_log
from kiln_vllm.selftest.answers import CHAT
from kiln_vllm.selftest.server import FIXED_CACHE, serve


@pytest.mark.skipif("REAL_MODEL" not in os.environ, reason="REAL_MODEL names no SmolLM2-135M-Instruct folder")
def test_a_small_chat_model_knows_a_capital(tmp_path):
    with serve(Path(os.environ["REAL_MODEL"]), tmp_path / "server.log", FIXED_CACHE, {}, 900) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.post(CHAT, messages=question, temperature=0, max_tokens=24)
    print(reply["choices"][0]["message"]["content"])
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert server_log.faults(server.log()) == []
