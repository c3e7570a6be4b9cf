"""The image's own lines on /metrics, through vLLM's extension point for loggers of statistics."""

import os
from typing import Any

from prometheus_client import Gauge

from kiln.formats import features
from kiln_vllm import facts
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


class ImageMetrics(StatLoggerBase):
    def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
        pass

    def record(self, *stats: Any, **more: Any) -> None:
        pass

    def log_engine_initialized(self) -> None:
        """By now the ranks have loaded the model and captured their graphs, so every report is in."""
        if facts.FOLDER.is_dir():
            image = facts.read()
            # An image cannot hold its own digest, so `kiln deploy` passes it.
            _IMAGE.labels(os.environ.get("KILN_DIGEST", ""), image.image_id, image.arm).set(1)
        states = reports.of_this_server()
        for state in states:
            rank = "" if state.rank is None else state.rank
            _FEATURE.labels(state.feature, rank, "" if state.active else state.detail).set(state.active)
        for name, why in features.faults(states).items():
            logger.warning("The feature %s is asked for, but is not active: %s", name, why)
