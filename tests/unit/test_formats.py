import shlex
from typing import Literal, TypedDict

import pytest

from kiln.errors import KilnError, UsageError
from kiln.formats import flags, schema, secrets
from kiln.formats.launch import Launch

PROFILE = shlex.split("""--tensor-parallel-size 4 --compilation-config '{"mode": 0, "sizes": [1]}'""")


@pytest.mark.parametrize(
    ("user", "gpus"),
    [
        ("", 4),
        ("-tp 8", 8),
        ("--tensor_parallel=2 -pp 2 -dp 2", 8),
        ("-dp 2 -dcp 2", 8),
        ("-pcp 2", 8),
        ("-dp 4 -dpl 1", 4),
        ("-dp 4 --data-parallel-rank 0", 4),
        ("-tp 8 -pp 2 --nnodes 2", 8),
    ],
)
def test_the_gpu_count(user, gpus):
    assert flags.effective(PROFILE, user.split()).gpus == gpus


def test_a_size_that_is_no_number_is_named():
    with pytest.raises(UsageError, match="--tensor-parallel-size takes a whole number, not 'four'"):
        _ = flags.parse(["-tp", "four"]).gpus


@pytest.mark.parametrize(
    ("user", "model"),
    [
        ("/model --seed 1", "/model"),
        ("--seed 1 /model", "/model"),
        ("--enforce-eager /model", "/model"),
        ("--model=/model", "/model"),
        ("--tokenizer /model", None),
        ("--tokenizer=/model", None),
        ("--served-model-name a /model", None),
        ("-sc.model /model", None),
        ("--a-forks-flag /model", None),
    ],
)
def test_which_word_is_the_model(user, model):
    assert flags.parse(user.split()).model == model


def test_values_have_one_name_and_a_type():
    user = "-cc.mode=3 -sc None --disable-prefix-caching --config=a.yaml --served_model_name a -O2 --seed -1"
    found = flags.effective(PROFILE, user.split())
    assert found.config == "a.yaml"
    assert found.values == {
        "tensor-parallel-size": "4",
        "compilation-config": {"mode": 3, "sizes": [1]},
        "speculative-config": None,
        "enable-prefix-caching": False,
        "served-model-name": ["a"],
        "optimization-level": "2",
        "seed": "-1",
    }


@pytest.mark.parametrize(
    ("args", "env"),
    [
        ("", "AWS_SECRET_KEY=x"),
        ("", "AWS_SECRET_ACCESS_KEY=x"),
        ("", "HF_TOKEN=x"),
        ("", "hf_token=x"),
        ("", "LICENSE_KEY=x"),
        ("", "PGPASSWORD=x"),
        ("", "LMCACHE_REMOTE_URL=redis://:hunter2@cache:6379"),
        ("--api-key a b", "A=1"),
        ("--api_k=a", "A=1"),
        ("--hf-token x", "A=1"),
        ("--kv-transfer-config.extra.password=x", "A=1"),
        ("""--kv-transfer-config '{"extra": {"secret_key": "0123456789"}}'""", "A=1"),
    ],
)
def test_the_ledger_refuses_what_evidence_would_mask(args, env):
    with pytest.raises(UsageError, match="is a secret"):
        Launch.from_options(None, None, args, [env])
    stored = Launch(args=tuple(shlex.split(args)), env=dict([env.split("=", 1)])).to_json()
    assert secrets.mask_json(stored) != stored
    assert Launch.from_json(stored).to_json() == stored  # an older ledger may hold it


@pytest.mark.parametrize(
    ("args", "env"),
    [
        ("", "LMCACHE_CACHE_KEY=0123456789"),
        ("--max-num-batched-tokens 8384 --tokenizer /model", "TOKENIZERS_PARALLELISM=false"),
        ("--ssl-keyfile /etc/tls/server.key --hf-token", "AWS_ACCESS_KEY_ID=0123456789"),
        ("--hf-overrides.eos_token=0123456789", "OTEL_ENDPOINT=http://collector:4317/a@b"),
    ],
)
def test_evidence_keeps_what_the_ledger_takes(args, env):
    stored = Launch.from_options("m", "r", args, [env]).to_json()
    assert secrets.mask_json(stored) == stored


def test_secrets_are_masked_in_running_text(monkeypatch):
    monkeypatch.setenv("SITE_TOKEN", "from-the-environment")
    hidden = "0123456789"
    text = (
        f"Bearer {hidden} --api-key '{hidden}' MY_KEY={hidden} 'api_key': ['{hidden}'] from-the-environment"
    )
    masked = secrets.mask(text)
    assert masked == "Bearer [key] --api-key '[key]' MY_KEY=[key] 'api_key': ['[key]'] [key]"
    plain = "the first token arrived-late; --api-key $VLLM_API_KEY; sort_key=0123456789"
    assert secrets.mask(f"{plain} {masked}") == f"{plain} {masked}"


class Part(TypedDict):
    kind: Literal["a", "b"]
    size: int


class Whole(TypedDict, total=False):
    parts: list[Part]
    labels: dict[str, str | None]
    ratio: float


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({"parts": [{"kind": "a", "size": 1}], "labels": {"x": None}, "ratio": 1}, None),
        ([], "it must be an object, not a list"),
        ({"parts": [{"kind": "a"}]}, "parts[0].size is missing"),
        ({"parts": [{"kind": "a", "size": True}]}, "parts[0].size must be a whole number, not True"),
        ({"parts": [{"kind": "c", "size": 1}]}, "parts[0].kind must be 'a' or 'b', not 'c'"),
        ({"labels": {"x": 1}}, "labels.x must be text or null, not 1"),
        ({"ratio": float("nan")}, "ratio must be a number, not nan"),
        ({"lables": {}}, "unknown key 'lables'; did you mean labels?"),
    ],
)
def test_a_wrong_shape_is_named(value, problem):
    assert schema.problem(value, Whole, closed=True) == problem


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b"{}", "no schema number"),
        (b'{"schema": true}', "no schema number"),
        (b'{"schema": 3}', "schema 3, and this kiln reads up to 2; upgrade kiln"),
    ],
)
def test_an_unreadable_version_is_named(data, message):
    with pytest.raises(KilnError, match=f"a.json .*{message}"):
        schema.versioned(data, "a.json", 2)
