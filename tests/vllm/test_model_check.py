"""What the doctor and the entry point say of a checkpoint, given the files that a small GLM is written as."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kiln.errors import KilnError
from kiln.formats import flags
from kiln.formats.safetensors import Tensor
from kiln_vllm.checkpoint import folder as folders
from kiln_vllm.checkpoint import memory, verdict
from kiln_vllm.checkpoint.serving import Serving
from kiln_vllm.doctor import model as doctor
from kiln_vllm.small_glm import checkpoint, weights
from kiln_vllm.small_glm.config import model_config
from kiln_vllm.small_glm.design import SHAPES, Design
from kiln_vllm.small_glm.matrices import random_matrix
from kiln_vllm.small_glm.tokenizer import build_tokenizer
from tests.vllm.support.glm_in_vllm import PROFILES
from tests.vllm.support.tiny_glm import tiny

H200 = 143771 << 20
OFFLINE = {"HF_HOME": "/nowhere", "HF_HUB_OFFLINE": "1"}


def serving(*words):
    return Serving(flags.effective(PROFILES["default"]["args"], words), ["bfloat16_fe2m1f"])


def check(folder, *words, environ=OFFLINE, gpu=H200):
    return doctor.check(str(folder), serving(*words), environ, gpu)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folders = {shape: tmp_path_factory.mktemp(shape) for shape in SHAPES}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "_SHARD_BYTES", 8 * 10**6)
        for shape, folder in folders.items():
            checkpoint.write_checkpoint(tiny(shape), folder)
    return folders


@pytest.fixture
def model(written, tmp_path):
    return Path(shutil.copytree(written["nvfp4"], tmp_path / "model"))


def shard(model, number=1):
    return sorted(model.glob("*.safetensors"))[number]


def configure(model, change):
    config = json.loads((model / "config.json").read_text())
    change(config)
    (model / "config.json").write_text(json.dumps(config))


def rewrite(model, drop="\0", add=None):
    for number, file in enumerate(sorted(model.glob("*.safetensors"))):
        kept = {name: each.clone() for name, each in load_file(file).items() if drop not in name}
        save_file(kept | ((add or {}) if number == 0 else {}), file)


def dangle(path):
    path.unlink()
    path.symlink_to("../../blobs/0123")


def shared_expert_with_two_scales(model):
    prefix = "model.layers.1.mlp.shared_experts"
    sizes = {"gate_proj": (128, 512), "up_proj": (128, 512), "down_proj": (512, 128)}
    parts = {name: random_matrix("nvfp4", *size) for name, size in sizes.items()}
    rewrite(model, prefix, {f"{prefix}.{name}.{k}": v for name in parts for k, v in parts[name].items()})
    configure(model, lambda config: config["quantization_config"]["ignore"].remove(f"{prefix}*"))


def folder_for_a_shard(model):
    file = shard(model)
    file.unlink()
    file.mkdir()


def groups_of_32(model):
    prefix, parts = "model.layers.1.mlp.experts.0.gate_proj.", random_matrix("nvfp4", 128, 512)
    parts["weight_scale"] = parts["weight_scale"][:, :16].contiguous()
    rewrite(model, prefix, {prefix + part: tensor for part, tensor in parts.items()})


FAULTS = {
    r"00002-of-\d+.safetensors is missing": lambda m: shard(m).unlink(),
    r"00002-of-\d+.safetensors is cut: it has 4,000,000 bytes": lambda m: os.truncate(shard(m), 4 * 10**6),
    "is cut inside its header, at 0 bytes": lambda m: shard(m).write_bytes(b""),
    "is too long": lambda m: os.truncate(shard(m), 10**8),
    "is not a safetensors file": lambda m: shard(m).write_text("<!DOCTYPE html><title>Sign in</title>"),
    "has no valid safetensors header": lambda m: shard(m).write_bytes(bytes(4096)),
    "safetensors is a git-LFS pointer": lambda m: shard(m).write_text(
        "version https://git-lfs.test/spec/v1\n"
    ),
    "tokenizer.json is a git-LFS": lambda m: (m / "tokenizer.json").write_text(
        "version https://git-lfs.test\n"
    ),
    "safetensors is a dangling link to ../../blobs/0123": lambda m: dangle(shard(m)),
    "config.json is a dangling link": lambda m: dangle(m / "config.json"),
    "cannot read .*: Is a directory": folder_for_a_shard,
    "config.json is missing": lambda m: (m / "config.json").unlink(),
    "config.json is not JSON": lambda m: (m / "config.json").write_text("[" * 100_000),
    "tokenizer.json is not JSON": lambda m: os.truncate(m / "tokenizer.json", 100),
    "has no weight_map": lambda m: (m / folders.INDEX).write_text("{}"),
    "holds no weights": lambda m: [path.unlink() for path in m.glob("model*")],
    "no usable n_routed_experts": lambda m: configure(m, lambda c: c.update(n_routed_experts="16")),
    "wrong type": lambda m: configure(m, lambda c: c.update(indexer_types=3)),
    "the first its own": lambda m: configure(m, lambda c: c.update(indexer_types=["shared"] * 3)),
    "lacks model.layers.1.self_attn.indexer.wq_b and 7 more": lambda m: configure(
        m, lambda c: c.update(indexer_types=["full"] * 3)
    ),
    "lacks model.layers.2.mlp.experts.7.gate_proj and 2 more": lambda m: rewrite(
        m, "layers.2.mlp.experts.7."
    ),
    "lacks model.layers.1.mlp.experts.0.gate_proj.weight_scale_2": lambda m: rewrite(m, "weight_scale_2"),
    "a router scores 16 experts": lambda m: configure(m, lambda c: c.update(n_routed_experts=12)),
    r"no MTP layer \(model.layers.3\)": lambda m: rewrite(m, "layers.3."),
    "does not quantize model.layers.3.self_attn": lambda m: configure(
        m, lambda c: c["quantization_config"]["ignore"].remove("model.layers.3*")
    ),
    "quantizes model.layers.2.mlp.experts": lambda m: configure(
        m, lambda c: c["quantization_config"]["ignore"].append("model.layers.2.*")
    ),
    "two global scales in model.layers.1.mlp.shared_experts.gate_up_proj": shared_expert_with_two_scales,
    "no Marlin for float16": lambda m: configure(m, lambda c: c.update(dtype="float16")),
    "experts are integers": lambda m: rewrite(
        m, add={"model.layers.1.mlp.experts.0.up_proj.qweight": torch.zeros(4, dtype=torch.int32)}
    ),
    "a scale for every 16 weights": groups_of_32,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_published_shape_passes(written, shape):
    assert check(written[shape]).status == "ok"
    verdict.require_servable(str(written[shape]), serving(), OFFLINE)


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_refused_before_the_weights_load(model, message):
    FAULTS[message](model)
    assert check(model).status == "fail"
    with pytest.raises(KilnError, match=message):
        verdict.require_servable(str(model), serving(), OFFLINE)
    verdict.require_servable(str(model), serving(), OFFLINE | {verdict.SKIP: "1"})


def test_every_faulty_shard_is_named_at_once(model):
    first, second = shard(model, 0), shard(model, 1)
    first.unlink()
    os.truncate(second, 20)
    assert [line.split()[0] for line in check(model).detail.splitlines()] == [str(first), str(second)]


def test_flags_that_mend_a_fault_are_heeded(model):
    rewrite(model, "layers.3.")
    configure(model, lambda config: config.update(dtype="float16"))
    assert check(model, "--speculative-config", "None", "--dtype=bfloat16").status == "ok"
    assert "4 heads cannot be divided among 8 ranks" in check(model, "-tp=8").detail
    shard(model).unlink()
    verdict.require_servable(str(model), serving("--load-format=dummy"), OFFLINE)


def test_quantization_is_read_from_the_side_file_alone(model):
    configure(model, lambda config: config.pop("quantization_config"))
    assert check(model).status == "ok"
    (model / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert "does not quantize model.layers.0.self_attn" in check(model).detail


def test_a_name_is_found_in_the_hugging_face_cache(model, tmp_path):
    repository = tmp_path / "hub/models--site--glm"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("1a2b\n")
    shard(model).unlink()
    shutil.copytree(model, repository / "snapshots/1a2b")
    environ = OFFLINE | {"HF_HOME": str(tmp_path)}
    assert "is missing" in check("site/glm", environ=environ).detail
    assert "nor in the Hugging Face cache" in check("site/glm", "--revision=other", environ=environ).detail
    verdict.require_servable("site/glm", serving(), environ | {"HF_HUB_OFFLINE": "0"})


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_a_download_of_the_weights_alone_is_warned_of(model, name):
    (model / name).unlink()
    finding = check(model)
    assert finding.status == "warn"
    assert name.partition(".")[0] in finding.detail


def test_weights_and_context_that_do_not_fit_are_told_apart(model):
    assert check(model, gpu=10**6).status == "fail"
    finding = check(model, gpu=memory.WORKING_BYTES + 10**8)
    assert finding.status == "warn"
    assert "one request may need 196,608" in finding.detail


def test_the_estimate_of_the_real_model_counts_whole_and_divided_tensors_and_shared_indexers():
    """One layer of each kind is made with no memory, and stands for the others."""
    small = Design(layers=2, experts=8, spare_indexer_weights=True)
    with torch.device("meta"):
        sizes = {name: each.nbytes for name, each in weights.tensors(small, build_tokenizer(2048))}
    real, tensors = Design(layers=78, dense_layers=3), {}
    for name, size in sizes.items():
        kind = int(name.split(".")[2]) if ".layers." in name else None
        for layer in {None: [0], 0: range(3), 1: range(3, 78), 2: [78]}[kind]:
            if ".indexer." not in name or real.runs_indexer(layer):
                times = real.experts // small.experts if ".experts." in name else 1
                tensors[f"{name}.{layer}"] = Tensor("", (), Path(), 0, size * times)
    needs = memory.estimate(folders.Checkpoint(Path(), model_config(real, [0]), {}, tensors), serving())
    assert sum(tensor.size for tensor in tensors.values()) == pytest.approx(318e9, rel=0.01)
    assert needs.weight_bytes == pytest.approx(81.7e9, rel=0.01)
    assert needs.token_bytes == 79 * 576 * 2 + 22 * 132
