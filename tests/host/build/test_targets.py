"""A user's own flake: a target in one new file, and arms with slips in them."""

import json

import pytest

from kiln.build.setup import nix
from kiln.cli import main
from kiln.errors import KilnError
from kiln.formats import flags, target

FLAKE = """{
  inputs.kiln.url = "%s";
  outputs = { self, kiln }: { packages.x86_64-linux.default = (%s).image; };
}
"""
TARGET = """# Qwen on two H100s.
targets: targets.generic-hopper // {
  model = "Qwen";
  gpu = { name = "H100"; capability = 90; memoryMiB = 81559; };
  serve.args = { tensor-parallel-size = 2; reasoning-parser = "qwen3"; };
  log."--reasoning-parser=qwen3" = "qwen3";
}
"""
NEW_FLAG = """\
--- a/vllm/entrypoints/common/cli_args.py
+++ b/vllm/entrypoints/common/cli_args.py
@@ -514,1 +514,2 @@
     parser = AsyncEngineArgs.add_cli_args(parser)
+    parser.add_argument("--site-name")
"""


@pytest.fixture
def build(flake, image, tmp_path):
    """build(expression, **files) is the layout of an arm in a flake that has kiln as its input."""
    image()

    def run(expression, files=()):
        folder = tmp_path / "flake"
        folder.mkdir()
        for name, text in {"flake.nix": FLAKE % (flake.url, expression), **dict(files)}.items():
            (folder / name).write_text(text)
        nix.run("nix", "build", f"path:{folder}", "--out-link", tmp_path / "result")
        return tmp_path / "result"

    return run


def arm(body):
    return f'kiln.lib.mkArm {{ name = "mine"; overlays = [ kiln.overlays.control (final: prev: {body}) ]; }}'


def serving(args="", env=""):
    return arm(f"{{ serve = {{ args = prev.serve.args // {{ {args} }}; env = {{ {env} }}; }}; }}")


def read(layout, name):
    return json.loads((layout / name).read_bytes())


def blob(layout, descriptor):
    return read(layout, f"blobs/{descriptor['digest'].replace(':', '/')}")


def test_a_new_target_is_one_file(build):
    own = """kiln.lib.mkArm {
      name = "site"; flake = self; target = ./qwen-2xh100.nix; overlays = [ kiln.overlays.control ];
    }"""
    layout = build(own, {"qwen-2xh100.nix": TARGET})
    record = read(layout, "record.json")
    log = {"--reasoning-parser=qwen3": "qwen3"}
    assert target.of(record) == target.Target("qwen-2xh100", "Qwen", "H100", 90, 81559 << 20, log)
    assert flags.parse(record["serve"]["args"]).gpus == 2
    assert not [patch for patch in record["patches"] if "glm" in patch["name"]]
    manifest = blob(layout, read(layout, "index.json")["manifests"][0])
    labels = blob(layout, manifest["config"])["config"]["Labels"]
    assert (labels["kiln.target"], labels["kiln.gpu.count"]) == ("qwen-2xh100", "2")
    assert "Qwen on H100" in labels["org.opencontainers.image.description"]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (arm("{ patchs = prev.patches; }"), r"sets 'patchs', which nothing reads; did you mean patches\?"),
        (arm('{ env.A = "1"; }'), r"did you mean serve\.env\?"),
        (
            arm("{ serve = prev.serve // { arg = { }; }; }"),
            r"serve has no attribute 'arg'; did you mean args\?",
        ),
        (arm("{ marlin = prev.marlin // { type = [ ]; }; }"), r"did you mean types\?"),
        (serving("max-modle-len = 4096;"), r"max-modle-len, which is no flag.*did you mean max-model-len\?"),
        (serving(env='VLLM_GLM52_SM90_FUSED_MEO = "1";'), r"did you mean VLLM_GLM52_SM90_FUSED_MOE\?"),
        (serving("compilation-config.cudagraph_mod = 0;"), r"did you mean cudagraph_mode\?"),
        ('(kiln.lib.forTarget "generic-hoper").arm "default"', r"did you mean generic-hopper\?"),
        ('(kiln.lib.forTarget { name = "a"; modle = "b"; }).arm "default"', r"did you mean model\?"),
        ('(kiln.lib.forTarget "generic-hopper").arm "attention-fp8"', "has no arm attention-fp8: that arm"),
    ],
)
def test_a_slip_stops_the_build_with_a_suggestion(build, expression, message):
    with pytest.raises(KilnError, match=message):
        build(expression)


def test_an_arm_may_have_flags_and_attributes_of_its_own(build):
    body = """{
      patch = ./flag.patch;
      patches = prev.patches ++ [ final.patch ];
      serve = prev.serve // { args = prev.serve.args // { site-name = "north"; }; };
    }"""
    record = read(build(arm(body), {"flag.patch": NEW_FLAG}), "record.json")
    assert flags.parse(record["serve"]["args"]).get("site-name") == "north"


def test_the_targets_are_listed_and_a_wrong_one_is_bad_usage(flake, capsys):
    assert main(["targets", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["targets"]
    assert [row["name"] for row in rows] == flake.evaluate("lib.targets", "builtins.attrNames")
    assert all(row["summary"] for row in rows)
    default = flake.evaluate("lib", 'lib: (lib.arm "default").target.name')
    assert [row["name"] for row in rows if row["default"]] == [default]
    assert main(["build", "--target", "glm-5.2-4xh20"]) == 2
    assert "Did you mean glm-5.2-4xh200?" in capsys.readouterr().err
