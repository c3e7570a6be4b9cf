"""A chat has exactly the tokens of its whole text, and only what is new to its salt is tokenised."""

import json
import uuid
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import TokenizersBackend

from kiln_vllm.features.token_cache.pieces import Cutter
from kiln_vllm.features.token_cache.renderer import _Params
from kiln_vllm.plugin.salted_cache import SaltedCache
from kiln_vllm.small_glm.tokenizer import BYTES, CONTROL_TOKENS, TAGS, build_tokenizer, save_tokenizer
from tests.vllm.support.glm_in_vllm import write_config
from tests.vllm.support.scripted_vllm import Server

WORDS = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
SPLITTERS = [
    None,
    pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(WORDS, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    ),
    pre_tokenizers.ByteLevel(add_prefix_space=True),
    pre_tokenizers.Metaspace(prepend_scheme="first"),
    pre_tokenizers.Metaspace(prepend_scheme="always", split=False),
]
NORMALISERS = [None, normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Strip()]
# So few characters that names often overlap.
LETTERS = "<>ab \n\u0301"
seldom = st.sampled_from([False] * 9 + [True])
added_tokens = st.builds(
    AddedToken,
    st.text("<>a ", min_size=1, max_size=3),
    special=st.sampled_from([True, True, False]),
    **dict.fromkeys(["normalized", "lstrip", "rstrip", "single_word"], seldom),
)


def small_tokenizer(added, splitter=None, normaliser=None, kind=TokenizersBackend, **options):
    merges = [(first, second) for first in "<>aĠ▁ " for second in "<>aĠ"]
    names = dict.fromkeys([*BYTES, *LETTERS, "▁", "á", *map("".join, merges)])
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, merges, **options))
    backend.pre_tokenizer, backend.normalizer = splitter, normaliser
    backend.add_tokens(added)
    return kind(tokenizer_object=backend)


@settings(max_examples=500)
@given(
    added=st.lists(added_tokens, min_size=1, max_size=3, unique_by=lambda token: token.content),
    splitter=st.sampled_from(SPLITTERS),
    normaliser=st.sampled_from(NORMALISERS),
    random=st.randoms(use_true_random=True),
)
def test_the_pieces_have_the_tokens_of_the_whole_for_any_added_tokens(added, splitter, normaliser, random):
    tokenizer = small_tokenizer(added, splitter, normaliser)
    cutter = Cutter(tokenizer)
    if not cutter.names:
        assert cutter.pieces("<a> <a>") == ["<a> <a>"]
        return
    text = "".join(random.choices([*LETTERS, *(token.content for token in added)], k=200))
    pieces = tokenizer(cutter.pieces(text), add_special_tokens=False)["input_ids"]
    assert [each for piece in pieces for each in piece] == tokenizer.encode(text, add_special_tokens=False)


def test_a_tokenizer_that_the_reasoning_does_not_cover_is_not_cut():
    class OwnPython(TokenizersBackend):
        def _encode_plus(self, *args, **options):
            return super()._encode_plus(*args, **options)

    added = [AddedToken("<a>", special=True)]
    splits_them = small_tokenizer(added)
    splits_them.split_special_tokens = True
    assert Cutter(small_tokenizer(added)).pieces("b<a>b<a>") == ["b", "<a>b", "<a>"]
    for other in (
        small_tokenizer(added, dropout=0.1),
        small_tokenizer(added, kind=OwnPython),
        splits_them,
        None,
    ):
        assert Cutter(other).pieces("b<a>b<a>") == ["b<a>b<a>"]


PARTS = [*CONTROL_TOKENS, *TAGS, "<", "<|", "user", "|>", "[", "gMASK]", " ", "\n", "é", "hello"]
texts = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=5).map("".join)


def call(text):
    return {"id": "1", "type": "function", "function": {"name": "go", "arguments": json.dumps({"a": text})}}


messages = st.one_of(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "system", "developer"]), "content": texts}),
    st.fixed_dictionaries({"role": st.just("tool"), "tool_call_id": st.just("1"), "content": texts}),
    st.fixed_dictionaries(
        {"role": st.just("assistant"), "content": texts, "reasoning": texts},
        optional={"tool_calls": st.lists(texts.map(call), max_size=2)},
    ),
)
places = st.integers(0, 6)
options = st.fixed_dictionaries(
    {"cache_salt": st.sampled_from([None, "one", "two"])},
    optional={
        "chat_template_kwargs": st.just({"clear_thinking": False}),
        "add_generation_prompt": st.booleans(),
        "add_special_tokens": st.booleans(),
        "echo": st.booleans(),
        "truncate_prompt_tokens": st.integers(1, 60) | st.just(-1),
        "truncation_side": st.sampled_from(["left", "right"]),
    },
)


@settings(max_examples=40)
@given(
    turns=st.lists(st.tuples(places, places, st.lists(messages, min_size=1, max_size=3), options), max_size=5)
)
def test_a_history_that_is_edited_cut_or_forked_has_the_tokens_of_its_whole_text(server, turns):
    history = []
    for start, length, new, more in turns:
        history[start : start + length] = new
        body = {"messages": history, "return_token_ids": True, "max_tokens": 1, **more}
        cached = server.whole("chat/completions", **body)["prompt_token_ids"]
        with mock.patch.object(server.engine.renderer, "_cutter", None):
            assert cached == server.whole("chat/completions", **body)["prompt_token_ids"]


def test_a_tokenizer_still_adds_its_own_tokens_where_a_request_asks(server, monkeypatch):
    renderer, tokenizer = server.engine.renderer, small_tokenizer([AddedToken("<|user|>", special=True)])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "S $A", special_tokens=[("S", 7)]
    )
    monkeypatch.setattr(renderer, "tokenizer", tokenizer)
    params = _Params(max_total_tokens=99, add_special_tokens=True)
    assert renderer._tokenize_prompt({"prompt": "a<|user|>"}, params)["prompt_token_ids"][0] == 7


@pytest.fixture
def tokenised(server, monkeypatch):
    """tokenised(path, **body) is all that the tokenizer is given for a request."""
    kind, given_texts = type(server.engine.tokenizer), []
    encode = kind.__call__

    def recorded(self, text, **options):
        given_texts.extend(text)
        return encode(self, text, **options)

    def tokenised(path, **body):
        given_texts.clear()
        assert server.client.post(path, json={"model": "glm", **body}).status_code == 200
        return "".join(given_texts)

    monkeypatch.setattr(kind, "__call__", recorded)
    return tokenised


@pytest.mark.parametrize(
    ("path", "field", "more"),
    [
        ("/v1/chat/completions", "messages", {}),
        ("/v1/responses", "input", {}),
        ("/v1/messages", "messages", {"max_tokens": 9}),
    ],
)
def test_a_turn_tokenises_only_what_is_new_to_its_salt(tokenised, path, field, more):
    old, new, salt = (uuid.uuid4().hex for _ in range(3))
    history = [{"role": "user", "content": old}, {"role": "assistant", "content": "yes"}]
    longer = {field: [*history, {"role": "user", "content": new}], **more}
    assert old in tokenised(path, **{field: history}, cache_salt=salt, **more)
    assert tokenised(path, **longer, cache_salt=salt) == f"<|user|>{new}"
    assert old in tokenised(path, **longer, cache_salt="another")
    assert old in tokenised(path, **longer)


@pytest.mark.parametrize("path", ["/tokenize", "/v1/messages/count_tokens"])
def test_a_route_that_takes_no_salt_stores_nothing(tokenised, path):
    history = [{"role": "user", "content": (secret := uuid.uuid4().hex)}]
    assert secret in tokenised(path, messages=history)
    assert secret in tokenised("/v1/chat/completions", messages=history)
    assert secret not in tokenised(path, messages=history)


def test_a_history_past_the_context_is_refused(server):
    response = server.post("chat/completions", messages=[{"role": "user", "content": "1" * 1000}] * 200)
    assert response.status_code == 400 and "maximum context length" in response.text


def test_a_token_that_the_model_lacks_is_refused(tmp_path):
    save_tokenizer(build_tokenizer(1000), folder := write_config(tmp_path, vocab_size=980))
    response = Server(folder).post("chat/completions", messages=[{"role": "user", "content": "hi"}])
    assert response.status_code == 400 and "out of vocabulary" in response.text


def test_the_cache_drops_what_was_used_longest_ago_to_keep_its_size():
    cache = SaltedCache(mib=1)
    for key in "abcd":
        cache.put(None, key, bytes(300_000))
        cache.get(None, "a")
    cache.put(None, "too large", bytes(1 << 20))
    assert [key for key in [*"abcd", "too large"] if cache.get(None, key)] == ["a", "c", "d"]
