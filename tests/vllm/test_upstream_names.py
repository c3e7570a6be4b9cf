"""The build's check of what kiln takes from vLLM, on the pinned release and on edits of it."""

import os
from pathlib import Path

import pytest

from kiln.build import feature_list
from kiln.build.builders import upstream_names, vllm_source
from kiln.errors import KilnError
from kiln_vllm import upstream
from kiln_vllm.plugin import extension_points, feature, needs

ATTENTION = "vllm/models/deepseek_v32/attention.py"


@pytest.fixture
def moved():
    def moved(old, new, folders=("fast_load", "fused_decode", "graph_attention")):
        users = {name: upstream_names.names_taken_in(feature.FOLDER / name) for name in folders}
        with vllm_source.opened(Path(os.environ["KILN_WHEEL"]), []) as source:
            text = source.text(ATTENTION)
            assert old in text
            source.patched[ATTENTION] = text.replace(old, new)
            return list(upstream_names.moved(source, upstream.TAKEN, users))

    return moved


def test_a_parameter_that_a_method_gains_names_the_features_that_use_it(moved):
    last = "        output: torch.Tensor,\n        layer_name: str,\n"
    [fault] = moved(last, f"{last}        more: int,\n")
    assert fault.startswith("fused_decode and graph_attention: ")
    assert "_sparse_indexer_and_attn is now" in fault and "layer_name, more)" in fault


def test_an_attribute_that_is_renamed_is_gone(moved):
    [fault] = moved("_index_rope_interleave", "_interleaves")
    assert fault.endswith("DeepseekV32Attention._index_rope_interleave is gone")


def test_a_change_that_no_feature_of_the_arm_uses_stops_nothing(moved):
    assert moved("_index_rope_interleave", "_interleaves", folders=["fast_load"]) == []


def test_each_manifest_names_needs_and_classes_that_the_plugin_knows():
    for name, manifest in feature_list.manifests().items():
        assert set(manifest.get("needs", [])) <= needs.NEEDS.keys()
        uses = {key: manifest[key] for key in ("extends", "patches") if key in manifest}
        extension_points.require_a_way_in(feature.Feature(name, **uses))


@pytest.mark.parametrize(
    ("name", "told"),
    [("InputProcessor", "add engine-client-classes to"), ("Executor", "has no way into vLLM")],
)
def test_a_class_that_vllm_would_never_use_is_refused(name, told):
    with pytest.raises(KilnError, match=f"the feature mine extends {name}.*{told}"):
        extension_points.require_a_way_in(feature.Feature("mine", extends={name: "mine.Mine"}))
