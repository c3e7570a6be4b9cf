"""What the first release (cb88076) offered and stored, run against today's code.

tests/host/support/capture_release.py made the sample with that release, so no git history is needed.
"""

import json
import subprocess
from pathlib import Path

import pytest

from kiln.build.setup import nix
from kiln.release.ledger import ledger_file
from tests.host.release.site import opened
from tests.host.support import offered
from tests.support.commands import kiln

SAMPLES = Path(__file__).parents[1] / "samples"
RELEASE = SAMPLES / "release-1"


def then(part):
    return json.loads((RELEASE / f"{part}.json").read_bytes())


def lost(old, new, path="", values=True):
    """Where `new` does not say all that `old` did. Keys may be added."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = [f"{path}.{key} is gone" for key in old if key not in new]
        return found + [
            each for key in old if key in new for each in lost(old[key], new[key], f"{path}.{key}", values)
        ]
    if isinstance(old, list) and isinstance(new, list) and (len(old) == len(new) or not values):
        pairs = enumerate(zip(old, new, strict=False))
        return [each for n, (was, now) in pairs for each in lost(was, now, f"{path}[{n}]", values)]
    same = type(old) is type(new) and (old == new or not values)
    return [] if same else [f"{path} was {old!r}, and is {new!r}"]


def test_the_comparison_sees_a_loss_but_not_an_addition():
    assert lost({"a": [{"b": 1}]}, {"a": [{"b": 1, "c": 2}]}) == []
    assert lost({"a": [{"b": 1}], "c": 0}, {"a": [{"b": True}]}) == [
        ".c is gone",
        ".a[0].b was 1, and is True",
    ]


@pytest.mark.parametrize(("command", "old"), then("commands").items(), ids=then("commands"))
def test_a_command_takes_all_that_it_took(command, old):
    new = offered.commands()[command]
    assert len(new["operands"]) >= len(old["operands"])
    pairs = [(was, new["options"][name]) for name, was in old["options"].items()]
    for was, now in pairs + list(zip(old["operands"], new["operands"], strict=False)):
        wider = {None: (None, "?", "*", "+"), "?": ("?", "*"), "+": ("+", "*")}
        assert now["nargs"] in wider.get(was["nargs"], [was["nargs"]])
        assert now["required"] <= was["required"]
        assert not now["choices"] or set(now["choices"]) >= set(was["choices"]) > set()
    added = [now for name, now in new["options"].items() if name not in old["options"]]
    # Before Python 3.12, argparse calls an operand required though it may be given no word.
    assert not [
        now
        for now in added + new["operands"][len(old["operands"]) :]
        if now["required"] and now["nargs"] != "*"
    ]


def test_a_site_that_it_wrote_answers_as_it_did(tmp_path, monkeypatch):
    """Its registry, ledger, bundles, signatures and evidence."""
    with opened(tmp_path, monkeypatch) as site:
        subprocess.run(["tar", "-xf", RELEASE / "site.tar.xz", "--no-same-owner"], cwd=tmp_path, check=True)
        site.ledger.write_text(site.ledger.read_text().replace(then("site")["host"], site.registry.host))
        monkeypatch.chdir(tmp_path)
        names = {**then("site"), "host": site.registry.host, "samples": str(SAMPLES)}
        before = site.ledger.read_bytes()
        losses = [
            each
            for old in then("session")
            for each in lost(old, offered.run(old["command"], names), old["command"])
        ]
        # A channel's bundle has grown by its settings and evidence.
        assert [
            each for each in losses if not each.startswith("export prod again.tar --json.json.bytes")
        ] == []
        assert site.ledger.read_bytes().startswith(before)

        image = str(ledger_file.read(site.ledger).channel("prod").pinned().image)
        for runtime in ("docker", "compose", "kubernetes"):
            assert image in kiln("render", "prod", "--format", runtime).out


def test_the_flake_has_every_output_that_it_had(flake):
    new = offered.flake_outputs(flake)
    assert [
        f"{name}.{each}" for name, old in then("flake").items() for each in old if each not in new[name]
    ] == []


def test_an_overlay_written_for_it_still_makes_an_image(flake):
    """It reads and sets each attribute that the first release's manual offered."""
    expression = """
      let
        kiln = builtins.getFlake "URL";
        mine = final: prev: {
          patches = prev.patches ++ [ (builtins.toFile "mine.patch" "") ];
          serve = prev.serve // {
            args = prev.serve.args // { max-model-len = 131072; };
            env = prev.serve.env // { A = "b"; };
          };
          kernels = prev.kernels ++ [ ];
          kernelFlags = prev.kernelFlags ++ [ "-lineinfo" ];
          marlin = { inherit (prev.marlin) types; flags = prev.marlin.flags ++ [ "-lineinfo" ]; };
          extraLayers = prev.extraLayers ++ [
            (final.layer.fromTrees { name = "site"; trees."etc/site" = builtins.toFile "site" ""; })
          ];
        };
        overlays = [ kiln.overlays.control kiln.overlays.default mine ];
        arm = kiln.lib.mkArm { name = "mine"; inherit overlays; };
      in
      [ arm.image.drvPath arm.profile.args (kiln.lib.arm "default+marlin-atomic").image.drvPath ]
    """.replace("URL", flake.url)
    image, args, joined = json.loads(nix.run("nix", "eval", "--impure", "--json", "--expr", expression))
    assert image.endswith("-mine.drv")
    assert args[args.index("--max-model-len") + 1] == "131072"
    assert joined.endswith(".drv")


@pytest.mark.parametrize("old", then("building"), ids=lambda old: old["command"])
def test_a_building_command_answers_in_the_same_form(old, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new = offered.run(old["command"], {})
    assert new["status"] == old["status"]
    assert lost(old, new, values=False) == []
