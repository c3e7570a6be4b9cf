"""kiln's reader of experts against vLLM's own loader, on the CPU."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

from kiln.errors import KilnError
from kiln.formats.safetensors import read_header
from kiln_vllm.features.fast_load import expert_reader
from kiln_vllm.small_glm import checkpoint
from tests.vllm.support.cpu_ranks import on_each_rank
from tests.vllm.support.glm_in_vllm import build, cpu_rank, engine_config
from tests.vllm.support.tiny_glm import tiny

SWITCH = "KILN_FAST_LOAD"
DESIGN = replace(tiny("nvfp4", layers=2, hidden=128, kv_rank=512), heads=4, expert_width=256)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    with mock.patch.object(checkpoint, "_SHARD_BYTES", 10**6):  # so that layers span files
        checkpoint.write_checkpoint(DESIGN, folder)
    return folder


def load(config, model, switch):
    """Each parameter's bytes, the names that were said to be loaded, and how many of them kiln read."""
    for parameter in model.parameters():
        parameter.data.view(-1).view(torch.uint8).fill_(0x55)
    with (
        mock.patch.dict(os.environ, {SWITCH: switch}),
        mock.patch.object(expert_reader, "_BUFFER_BYTES", 50_000),  # several for each parameter
        mock.patch.object(expert_reader, "fill", wraps=expert_reader.fill) as fill,
        mock.patch.object(DefaultModelLoader, "track_weights_loading") as track,
    ):
        loader = get_model_loader(config.load_config)
        loader.enable_weights_track = True
        loader.load_weights(model, config.model_config)
    names = track.call_args.args[1]
    held = {
        name: bytes(each.data.view(-1).view(torch.uint8).numpy()) for name, each in model.named_parameters()
    }
    return held, names, sum(len(call.args[0]) for call in fill.call_args_list)


@pytest.mark.parametrize(
    ("flags", "read"),
    [
        (["-tp=1"], [8, 2]),
        (["-tp=4"], [8, 2]),
        (["-tp=2", "--enable-expert-parallel"], [0, 0]),
        (["-tp=1", "--safetensors-load-strategy=eager"], [0, 0]),
    ],
)
def test_the_target_and_the_draft_get_the_same_bytes(folder, flags, read):
    config = engine_config(folder, *flags)

    def compare():
        models = [build(config, draft, "cpu") for draft in (False, True)]
        pairs = [(load(config, model, "1"), load(config, model, "0")) for model in models]
        return [(ours[:2] == theirs[:2], ours[2], theirs[2]) for ours, theirs in pairs]

    for rank in on_each_rank(config, compare):
        assert rank == [(True, count, 0) for count in read]


@pytest.fixture
def stored(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in read_header(path).items()}


def down_stack(stored):
    parameter = torch.empty(DESIGN.experts, DESIGN.hidden, DESIGN.expert_width // 2, dtype=torch.uint8)
    return expert_reader.stack_of("w2_weight", parameter, "model.layers.1.mlp.experts", stored, 0, 1)


@pytest.mark.parametrize(("shape", "read"), [("mixed", 8), ("requantized", 8), ("fp8", 0)])
def test_so_does_each_other_published_shape(tmp_path, shape, read):
    checkpoint.write_checkpoint(tiny(shape, layers=2, hidden=128, kv_rank=512), tmp_path)
    config = engine_config(tmp_path, "-tp=1", *(["--moe-backend=triton"] if shape == "fp8" else []))
    with cpu_rank(config):
        model = build(config, device="cpu")
        assert load(config, model, "1") == (*load(config, model, "0")[:2], read)


@pytest.mark.parametrize("change", [None, {"dtype": "I8"}, {"shape": (64, 256)}, {"size": 1}])
def test_a_layer_with_one_odd_tensor_is_left_to_vllm(stored, change):
    assert down_stack(stored)
    tensor = stored.pop(name := "model.layers.1.mlp.experts.3.down_proj.weight")
    assert down_stack(stored | ({name: tensor._replace(**change)} if change else {})) is None


def test_a_file_that_is_cut_meanwhile_is_named(stored, tmp_path):
    (cut := tmp_path / "cut.safetensors").touch()
    name = "model.layers.1.mlp.experts.3.down_proj.weight"
    with pytest.raises(KilnError, match=r"cut\.safetensors: it was cut short"):
        expert_reader.fill([down_stack(stored | {name: stored[name]._replace(file=cut)})])


@pytest.mark.patch("fast-load")
def test_marlins_scales_are_the_same_for_many_experts_at_once(monkeypatch):
    monkeypatch.setattr(marlin_utils_fp4, "_repack_marlin_experts", lambda weight, *sizes: weight)
    experts, hidden, width = 40, 256, 96  # the last batch is short, and the width is padded
    layer = mock.Mock(
        num_experts=experts,
        hidden_size=hidden,
        intermediate_size_per_partition=width,
        params_dtype=torch.bfloat16,
    )
    given = []
    for rows, columns in ((2 * width, hidden), (hidden, width)):
        scales = (torch.rand(experts, rows, columns // 16) * 100).to(torch.float8_e4m3fn)
        given += [torch.zeros(experts, rows, columns // 2, dtype=torch.uint8), scales, torch.rand(experts)]

    def prepared(switch, calls):
        monkeypatch.setenv(SWITCH, switch)
        permute = marlin_utils_fp4.marlin_permute_scales
        with mock.patch.object(marlin_utils_fp4, "marlin_permute_scales", wraps=permute) as spy:
            result = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(layer, *given, True)
        assert spy.call_count == calls
        return result

    for ours, theirs in zip(prepared("1", calls=4), prepared("0", calls=2 * experts), strict=True):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
        assert len(ours) == experts
