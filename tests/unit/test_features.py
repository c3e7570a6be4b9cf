"""The features' manifests, and their reports as the gate reads them."""

import ast
import re
from pathlib import Path

import pytest

from kiln.build import feature_list
from kiln.build.builders import upstream_names
from kiln.errors import KilnError, UsageError
from kiln.formats import features, server_log
from kiln.formats.features import Report
from kiln_vllm import upstream

ROOT = Path(__file__).parents[2]
LOG = (ROOT / "tests/samples/vllm-0.35.0/four-ranks.log").read_text()
MANIFESTS = [
    {"name": name, "switch": "", "reports": ""} | each for name, each in feature_list.manifests().items()
]
ON = {"KILN_FAST_LOAD": "1", "KILN_GRAPH_STEPS": "1"}
ALL_ACTIVE = [
    *(Report("fast-load", rank, True, "") for rank in range(4)),
    Report("graph-steps", None, True, ""),
]


def judged(reports, env=ON, **asked):
    log = LOG + "".join(
        f"\n(Worker pid=7) INFO 12-25 10:00:00 [feature.py:1] {each.line}" for each in reports
    )
    checks = server_log.check(log, server_log.Asked(site=["-tp", "4"], env=env, features=MANIFESTS, **asked))
    return {each.name[8:]: (each.ok, each.detail) for each in checks if each.name.startswith("feature ")}


def test_only_features_that_are_asked_for_must_be_active():
    assert judged(ALL_ACTIVE) == {"fast-load": (True, "active"), "graph-steps": (True, "active")}
    assert judged([], env={"KILN_FAST_LOAD": "0"}) == {}


def test_one_rank_that_is_not_active_fails_with_its_reason():
    reports = [*ALL_ACTIVE[:2], Report("fast-load", 2, False, 'a "flag"'), *ALL_ACTIVE[3:]]
    assert judged(reports)["fast-load"] == (False, 'not active: a "flag" (rank 2)')
    assert judged(reports, allow=["feature fast-load"])["fast-load"][0] is None


def test_so_does_a_feature_that_never_reports():
    assert judged(ALL_ACTIVE[:4])["graph-steps"] == (False, f"not active: {features.UNREPORTED}")


def test_a_draft_that_it_does_not_suit_is_no_fault():
    assert judged([*ALL_ACTIVE, Report("fast-load", 0, False, "BF16")])["fast-load"][0] is True


def test_a_switch_is_zero_or_one():
    with pytest.raises(UsageError, match="KILN_FAST_LOAD must be 0 or 1, not 'yes'"):
        features.expected(MANIFESTS, {"KILN_FAST_LOAD": "yes"}, 1)


def test_the_docs_list_is_made_from_the_manifests():
    page = (ROOT / "docs/develop/feature-list.md").read_text()
    assert page == feature_list.page(feature_list.manifests()), (
        "./kiln features --markdown > docs/develop/feature-list.md"
    )


def imports_from_vllm(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm":
                yield from ((path.relative_to(folder), node.module, each.name) for each in node.names)


def test_the_image_takes_vllms_names_only_through_one_module():
    """The two stand-ins for a GPU are there to reach into vLLM, and serve no request."""
    direct = {str(path) for path, _, _ in imports_from_vllm(ROOT / "src/kiln_vllm")}
    assert {path for path in direct if not path.startswith(("hollow_gpu/", "jit/pretend_gpu"))} == set()


def test_the_kernels_import_nothing_of_kilns_and_their_benchmarks_names_are_listed():
    folder = ROOT / "kernels/kiln_kernels"
    assert not any(
        re.search(r"(from|import) kiln(_vllm)?\b", path.read_text()) for path in folder.rglob("*.py")
    )
    listed = {
        (module, re.split(r"\W", entry)[0]) for module, each in upstream.TAKEN.items() for entry in each
    }
    assert {(module, name) for _, module, name in imports_from_vllm(folder)} <= listed


def test_an_import_that_upstream_does_not_list_stops_the_build(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from kiln_vllm.upstream import AsyncLLM as Client, Absent\n"
        "from kiln_vllm.upstream import (  # one (or two), more\n    envs,\n    Lacking,\n)\n"
    )
    with pytest.raises(KilnError, match=r"the feature mine imports Absent, Lacking from .* TAKEN"):
        upstream_names.build({"users": {"the feature mine": str(tmp_path)}}, tmp_path / "out")
