"""The feature in docs/develop/features.md, built as it is printed there and served on the hollow GPU."""

import json
import re

import pytest

from kiln.build import places
from kiln.build.setup import nix
from kiln.errors import KilnError
from tests.host.image.scripts import CONFINED, SITE_PACKAGES, last_json

PAGE = (places.flake() / "docs/develop/features.md").read_text()
FLAKE = """{
  inputs.kiln.url = "%s";
  outputs = { self, kiln }:
    let
      base = kiln.lib.targets."glm-5.2-4xh200";
      target = base // { tuned = base.tuned // { features = base.tuned.features ++ [ ./demo ]; }; };
      overlays = [ kiln.overlays.control kiln.overlays.default (final: prev: { %s }) ];
    in
    { packages.x86_64-linux.default = (kiln.lib.mkArm { name = "demo"; inherit overlays target; }).image; };
}
"""
NEW_PARAMETER = """\
--- a/vllm/models/deepseek_v32/attention.py
+++ b/vllm/models/deepseek_v32/attention.py
@@ -{line},0 +{next} @@
+        more: int,
"""


@pytest.fixture
def build(flake, image, tmp_path):
    image()
    (tmp_path / "flake/demo").mkdir(parents=True)
    for name, text in re.findall(r"^`([\w.]+)`[^\n]*:\n\n```\w+\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL):
        (tmp_path / "flake/demo" / name).write_text(text)

    def build(overlay=""):
        (tmp_path / "flake/flake.nix").write_text(FLAKE % (flake.url, overlay))
        nix.run("nix", "build", f"path:{tmp_path / 'flake'}", "--out-link", tmp_path / "result")
        return tmp_path / "result"

    return build


def test_a_new_feature_is_one_folder_and_one_line_and_every_feature_reports(build, podman):
    layout = build()
    record = json.loads((layout / "record.json").read_bytes())
    assert record["serve"]["env"]["KILN_DEMO"] == "1"
    assert "demo" in [each["name"] for each in record["features"]]
    assert any(each["path"].endswith("kiln_kernels/_demo.so") for each in record["gpu_code"]["libraries"])

    options = [
        *CONFINED,
        "--network=none",
        "--shm-size=2g",
        "--env=VLLM_PLUGINS=other",
        "--env=KILN_DIGEST=d",
    ]
    hollow = ["kiln-hollow-gpu", "/tmp/hollow", "1", "python3", "/checks/ask_of_features.py", "MODEL"]
    done = podman(
        "run", "--rm", *podman.run_options, *options, podman.load(layout), *hollow, "--enforce-eager"
    )
    told = last_json(done)
    assert told["listening"] == ["127.0.0.1"], "the ranks' ports take no key"
    assert (told["image"]["digest"], told["image"]["arm"]) == ("d", "demo")
    assert told["metrics"]["demo"] == told["metrics"]["fused-decode"] == [1, ""]
    inactive = {name: reason for name, (value, reason) in told["metrics"].items() if not value}
    assert inactive == {
        "fast-load": "vLLM did not reach its code",  # the hollow GPU's weights are made up, and not loaded
        "graph-attention": "steps that hold a prompt have no graphs",
        "graph-steps": "steps that hold a prompt have no graphs",
    }
    assert told["gate"] == {name: name not in inactive for name in told["metrics"]}
    assert told["doctor"]["status"] == "fail"
    assert [line.split()[0] for line in told["doctor"]["detail"].splitlines()] == list(inactive)


def test_a_signature_that_has_changed_stops_the_build_and_names_the_feature(build, built, tmp_path):
    source = built("default", "baseTree") / SITE_PACKAGES[1:] / "vllm/models/deepseek_v32/attention.py"
    line = source.read_text().splitlines().index("    def _should_prepare_mqa_query(") + 2
    (tmp_path / "flake/more.patch").write_text(NEW_PARAMETER.format(line=line, next=line + 1))
    with pytest.raises(KilnError, match=r"the feature fused-decode.*_should_prepare_mqa_query\(more, "):
        build("patches = prev.patches ++ [ ./more.patch ];")
