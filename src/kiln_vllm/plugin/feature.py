"""A feature at run time: its manifest, whether it is switched on, and its report."""

import functools
import os
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import tomllib
import torch

from kiln.formats.features import Report
from kiln.formats.switches import is_on
from kiln_vllm.plugin import needs, reports
from kiln_vllm.upstream import init_logger

FOLDER = Path(__file__).parents[1] / "features"

# vLLM prints only what is logged under its own name.
logger = init_logger("vllm.kiln")


@dataclass(frozen=True)
class Feature:
    name: str
    switch: str = ""
    patches: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    reports: str = ""
    extends: dict[str, str] = field(default_factory=dict)

    @property
    def package(self) -> str:
        return f"kiln_vllm.features.{self.name.replace('-', '_')}"

    @property
    def is_on(self) -> bool:
        return not self.switch or is_on(self.switch, os.environ)

    def can_run(self, config: Any) -> bool:
        """Whether it is switched on and has all that its manifest needs. What it lacks is reported."""
        return self.is_on and self.suits(needs.unmet(self.needs, self.kernels, config))

    def suits(self, objection: str | None) -> bool:
        """Whether there is no objection. Otherwise that is reported as the reason why it is not active."""
        if objection:
            self._report(False, objection)
        return not objection

    def report_active(self, detail: str) -> None:
        self._report(True, detail)

    def _report(self, active: bool, detail: str) -> None:
        is_rank = self.reports == "rank" and torch.distributed.is_initialized()
        _publish(Report(self.name, torch.distributed.get_rank() if is_rank else None, active, detail))


@functools.cache  # every layer says the same
def _publish(report: Report) -> None:
    logger.info("%s", report.line)
    reports.append([report])


@functools.cache
def installed() -> dict[str, Feature]:
    """The image's features by name, each after those that it requires. The build has checked each."""
    found = {}
    for path in sorted(FOLDER.glob("*/feature.toml")):
        manifest = tomllib.loads(path.read_text(encoding="utf-8"))
        name = path.parent.name.replace("_", "-")
        if any(path.parent.glob("*.cu")):
            manifest["kernels"] = [*manifest.get("kernels", []), path.parent.name]
        found[name] = Feature(
            name, **{key: manifest[key] for key in manifest.keys() & Feature.__annotations__}
        )
    order = TopologicalSorter({name: feature.requires for name, feature in found.items()}).static_order()
    return {name: found[name] for name in order}


def feature_of(module: str) -> Feature:
    """The feature whose folder holds this module. Pass `__name__`."""
    return installed()[module.split(".")[2].replace("_", "-")]
