"""The image's own lines on /metrics, through vLLM's extension point for loggers of statistics."""

import os
from typing import Any

from prometheus_client import Gauge

from kiln.formats import features
from kiln_vllm import facts
from kiln_vllm.histories.tiers import Tier
from kiln_vllm.plugin import reports
from kiln_vllm.plugin.feature import logger
from kiln_vllm.upstream import StatLoggerBase

_IMAGE = Gauge(
    "kiln_image_info", "The image that serves.", ["digest", "image_id", "arm"], multiprocess_mode="mostrecent"
)
_FEATURE = Gauge(
    "kiln_feature_active",
    "Whether a feature that the profile asks for is active.",
    ["feature", "rank", "reason"],
    multiprocess_mode="mostrecent",
)
_TIER = Gauge(
    "kiln_history_tier_active",
    "Whether the host cache, or the store below it, takes histories.",
    ["tier", "reason"],
    multiprocess_mode="mostrecent",
)


class ImageMetrics(StatLoggerBase):
    def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
        self._tiers: list[Tier] = []

    def record(self, *stats: Any, **more: Any) -> None:
        pass

    def log(self) -> None:
        """vLLM calls this every few seconds. The store's volume may fill, or have room again."""
        if (tiers := reports.tiers()) != self._tiers:
            if self._tiers:
                _TIER.clear()
            for tier in tiers:
                _TIER.labels(tier.name, "" if tier.active else tier.detail).set(tier.active)
            self._tiers = tiers

    def log_engine_initialized(self) -> None:
        """By now the ranks have loaded the model and captured their graphs, so every report is in."""
        if facts.FOLDER.is_dir():
            image = facts.read()
            # An image cannot hold its own digest, so `kiln deploy` passes it.
            _IMAGE.labels(os.environ.get("KILN_DIGEST", ""), image.image_id, image.arm).set(1)
        self.log()
        states = reports.of_this_server()
        for state in states:
            rank = "" if state.rank is None else state.rank
            _FEATURE.labels(state.feature, rank, "" if state.active else state.detail).set(state.active)
        for name, why in features.faults(states).items():
            logger.warning("The feature %s is asked for, but is not active: %s", name, why)
