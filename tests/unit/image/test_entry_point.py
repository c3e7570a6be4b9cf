import json
import os

import pytest

from kiln.errors import KilnError, UsageError
from kiln_vllm import facts
from kiln_vllm.entrypoint import arguments, caches, invocation, serve
from kiln_vllm.environment import cache_environment, image_environment

GRAPHS = json.dumps({"mode": 0, "sizes": [1, 2], "passes": {"fuse": True, "limit": 2.5}})
PROFILE = ["--tensor-parallel-size", "4", "--async-scheduling", "--compilation-config", GRAPHS]
IMAGE = facts.Facts("ab" * 32, "default", PROFILE, {"VLLM_SWITCH": "1"})


def words(user):
    return arguments.words(serve.request(IMAGE, user))


@pytest.mark.parametrize(
    "user",
    [
        ["org/glm", "--port", "1"],
        ["--model", "org/glm", "--port", "1"],
        ["--port", "1", "--model=org/glm"],
        ["serve", "org/glm", "--port", "1"],
        ["vllm", "serve", "org/glm", "--port", "1"],
        ["python3", "-m", "vllm.entrypoints.openai.api_server", "--model", "org/glm", "--port", "1"],
    ],
)
def test_the_model_goes_first_however_it_is_given(user):
    assert invocation.other_command(user, os.environ["PATH"]) is None
    assert words(user) == ["org/glm", *PROFILE, "--port", "1"]


@pytest.mark.parametrize(
    ("user", "kept"),
    [
        (["-tp", "2"], PROFILE[2:]),
        (["--tensor_parallel_size=2"], PROFILE[2:]),
        (["--no-async-scheduling"], PROFILE[:2] + PROFILE[3:]),
        (["-cc", '{"limit": 1.5}'], PROFILE[:3]),
        (['--compilation-config={"limit": 1.5}'], PROFILE[:3]),
        (["--seed", "-1", "--served-model-name", "a b; $(c)"], PROFILE),
    ],
)
def test_a_flag_replaces_the_profiles(user, kept):
    assert words(user) == kept + user


def test_a_dotted_flag_changes_one_key():
    user = ["-cc.passes.fuse=false", "-cc.sizes+", "3"]
    assert words(user) == [
        *PROFILE[:4],
        json.dumps({"mode": 0, "sizes": ["3"], "passes": {"fuse": False, "limit": 2.5}}),
    ]


@pytest.mark.parametrize(
    ("user", "message"),
    [
        ([], "name the model"),
        (["vllm", "serve"], "name the model"),
        (["--model"], "--model needs a value"),
        (["--model", "--port", "1"], "--model needs a value"),
        (["a", "--model", "b"], "named twice"),
        (["/not/mounted"], "no readable model at /not/mounted"),
    ],
)
def test_bad_usage_is_explained(user, message):
    with pytest.raises(UsageError, match=message):
        words(user)


@pytest.mark.parametrize(
    ("user", "command"),
    [
        (["--help=all"], ["vllm", "serve", "--help=all"]),
        (["serve", "-h"], ["vllm", "serve", "-h"]),
        (["collect-env"], ["vllm", "collect-env"]),
        (["vllm", "bench", "serve"], ["vllm", "bench", "serve"]),
        (["bash", "--help"], ["bash", "--help"]),
        (["bash", "-c", "a b"], ["bash", "-c", "a b"]),
        (["./bash"], ["./bash"]),
        (["./model.gguf"], None),
        (["gpt2"], None),
        (["env"], None),
    ],
)
def test_other_programs_run_as_they_are_given(tmp_path, monkeypatch, user, command):
    (tmp_path / "bin").mkdir()
    programs = dict.fromkeys(["bin/vllm", "bin/bash", "bin/env", "bash"], "#!/bin/sh")
    for name, text in {**programs, "model.gguf": "GGUF"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "env").mkdir()  # a model's folder wins over a program of its name
    monkeypatch.chdir(tmp_path)
    assert invocation.other_command(user, str(tmp_path / "bin")) == command


def test_given_variables_win_but_cannot_hide_the_driver():
    assert serve.environment(IMAGE, {})["VLLM_SWITCH"] == "1"
    environ = serve.environment(IMAGE, {"VLLM_SWITCH": "0", "LD_LIBRARY_PATH": "/site:"})
    assert environ["VLLM_SWITCH"] == "0"
    assert environ["LD_LIBRARY_PATH"].startswith("/site:/usr/local/nvidia/lib64:")


def test_a_hub_name_is_told_that_downloads_are_off():
    def said(given):
        return " ".join(serve.notes("org/glm", serve.environment(IMAGE, given)))

    assert "set HF_HUB_OFFLINE=0" in said({})
    assert "HF_HUB_OFFLINE" not in said({"HF_HUB_OFFLINE": "0"})


def test_two_images_share_only_the_weights_folder():
    one, two = (set(image_environment(digit * 64).values()) for digit in "12")
    assert {value for value in one & two if value.startswith("/cache")} == {"/cache/huggingface"}


def test_caches_are_made_or_the_cause_is_named(tmp_path):
    environ = {name: str(tmp_path / name) for name in cache_environment(IMAGE.image_id)}
    caches.prepare(IMAGE.image_id, environ)
    assert (tmp_path / "TRITON_CACHE_DIR").is_dir()
    (tmp_path / "file").touch()
    with pytest.raises(KilnError, match=r"cannot write .*file/x \(TRITON_CACHE_DIR\).*Mount a volume"):
        caches.prepare(IMAGE.image_id, {**environ, "TRITON_CACHE_DIR": str(tmp_path / "file/x")})


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ('{"schema": 2}', "schema 2"),
        ("{}", "as the build left"),
    ],
)
def test_a_damaged_profile_is_named(tmp_path, profile, message):
    (tmp_path / "profile.json").write_text(profile)
    with pytest.raises(KilnError, match=message):
        facts.read(tmp_path)


def test_too_little_shared_memory_for_a_copy_of_the_kv_cache_is_refused(tmp_path):
    caches.require_shared_memory(0, tmp_path / "absent")
    asked = serve.request(IMAGE, ["org/glm", "--kv-offloading-size=1000000"])
    with pytest.raises(KilnError, match="--shm-size 1000016g"):
        caches.require_shared_memory(asked.offloaded_gib, tmp_path)
