"""Where vLLM's attention layers break a graph for prompts. tests/gpu/test_agent_turns.py has the numbers."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.compilation import breakable_cudagraph as graphs
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v32 import attention
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

from tests.vllm.support.glm_in_vllm import build, cpu_rank, engine_config, write_config

FROM_PYTHON = [("indexer", "break", "may skip"), ("dense", "break")]


@pytest.fixture
def model(tmp_path, monkeypatch, request, reports):
    switch, *flags = getattr(request, "param", ["1"])
    monkeypatch.setenv("KILN_GRAPH_ATTENTION", switch)
    config = engine_config(write_config(tmp_path, num_hidden_layers=4), "-tp=1", *flags, arm="default")
    with cpu_rank(config):
        target, draft = build(config).model.layers, build(config, draft=True).model.layers["4"].mtp_block
        layers = {"indexed": target[0], "shared": target[3], "draft": draft}
        yield config, {name: layer.self_attn for name, layer in layers.items()}


@pytest.fixture
def captured(model, monkeypatch):
    """What a layer runs for a short prompt, and whether in the graph or in a break."""
    config, layers = model
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock)
    monkeypatch.setattr(graphs, "weak_ref_tensor", lambda tensor: tensor)

    def capture(name, tokens=256, **changes):
        layer, ran = layers[name], []

        def note(what, *more):
            ran.append((what, "graph" if graph._capturing else "break", *more))
            return torch.zeros(tokens, layer.num_heads, 512), None

        def index(*_, dense_mha_metadata_layer_name, **__):
            note("indexer", "may skip" if dense_mha_metadata_layer_name else "scores")

        monkeypatch.setattr(attention, "sparse_attn_indexer", graphs.eager_break_during_capture(index))
        monkeypatch.setattr(layer.impl, "forward_mqa", lambda *_: note("sparse"))
        own = {"forward_impl": lambda *_: note("dense"), "W_UV": torch.zeros(layer.num_heads, 512, 1)}
        for key, value in (own | {"v_head_dim": 1} | changes).items():
            monkeypatch.setattr(layer, key, value, raising=False)
        prefill = SimpleNamespace(route=SparseMLAPrefillRoute.DENSE_MHA)
        metadata = SimpleNamespace(prefill=prefill, shardq=None, num_actual_tokens=tokens)
        rows = torch.zeros(tokens, layer.num_heads)
        step = {"cudagraph_runtime_mode": CUDAGraphMode.PIECEWISE, "slot_mapping": {}}
        with (
            set_forward_context({layer.layer_name: metadata}, config, num_tokens=tokens, **step),
            graphs.BreakableCUDAGraphCapture() as graph,
        ):
            layer._sparse_indexer_and_attn(*[rows] * 12, layer.layer_name)
        assert metadata.prefill is prefill
        return ran

    return capture


@pytest.mark.patch("glm-layer-classes")
def test_only_an_indexer_breaks_the_graph_and_it_always_scores(captured, reports):
    assert captured("indexed") == [("indexer", "break", "scores"), ("sparse", "graph")]
    assert captured("shared") == [("sparse", "graph")]
    assert [active for active, _ in reports("graph-attention")] == [True]


@pytest.mark.parametrize("model", [["0"]], indirect=True)
def test_with_the_switch_off_the_layer_is_as_upstream_has_it(captured):
    assert captured("indexed") == FROM_PYTHON


@pytest.mark.patch("glm-layer-classes")
def test_the_draft_and_a_step_that_shardq_may_deal_out_run_from_python(captured):
    assert captured("draft")[-1] == ("dense", "break")
    assert captured("indexed", 1024, use_shardq=True) == FROM_PYTHON
    assert captured("indexed", 1008, use_shardq=True)[-1] == ("sparse", "graph")


@pytest.mark.patch("glm-layer-classes")
@pytest.mark.parametrize(
    "model",
    [["1", '--kv-transfer-config={"kv_connector": "ExampleConnector", "kv_role": "kv_both"}']],
    indirect=True,
)
def test_a_connector_that_acts_in_each_layer_keeps_attention_out_of_the_graph(captured, reports):
    assert captured("indexed") == FROM_PYTHON
    assert reports("graph-attention") == [(False, "the KV connector may have work to do in each layer")]


@pytest.mark.patch("sparse-decode")
def test_a_backend_may_take_the_product_that_follows_attention(captured, model):
    layer = model[1]["shared"]
    layer.impl.project_values = mock.Mock()
    captured("shared")
    assert layer.impl.project_values.call_args.args[1] is layer.W_UV
