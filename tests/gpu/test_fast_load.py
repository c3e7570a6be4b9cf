"""`fast-load` against vLLM's default loader, once every weight is in its kernel's layout."""

from dataclasses import replace

import pytest

from kiln_vllm import facts
from kiln_vllm.small_glm.checkpoint import write_checkpoint
from kiln_vllm.small_glm.design import SHAPES
from tests.gpu.support import reported
from tests.gpu.support.gpu_server import PATIENCE_S
from tests.gpu.support.loaders import differing, load_each

pytestmark = pytest.mark.skipif(not facts.read().has("fast-load"), reason="needs the feature fast-load")


@pytest.mark.parametrize("ranks", [1, 4])
def test_every_parameter_has_the_default_loaders_bytes(ranks, tmp_path):
    write_checkpoint(replace(SHAPES["nvfp4"].cut(ranks, of=4), experts=40), tmp_path / "model")
    ours, theirs = load_each(["kiln", "default"], tmp_path / "model", tmp_path, ranks, PATIENCE_S).values()

    assert len(ours) == len(theirs) == ranks
    assert "fast-load" in reported.active((tmp_path / "kiln/server.log").read_text())
    assert "fast-load" not in reported.active((tmp_path / "default/server.log").read_text())
    assert differing(ours, theirs) == []
