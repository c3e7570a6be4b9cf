"""The sizes of a small GLM, and the traits of the checkpoint that it imitates."""

from dataclasses import dataclass, replace
from typing import Literal

TOP_K = 8
NOPE, ROPE, VALUE = 192, 64, 256
INDEX_HEADS, INDEX_DIM, INDEX_TOP_K, INDEX_EVERY = 32, 128, 2048, 4
ROUTED_SCALE = 2.5
ROPE_THETA = 8e6
NORM_EPSILON = 1e-5
CONTEXT = 1_048_576


@dataclass(frozen=True)
class Design:
    """The defaults are NVIDIA's NVFP4 export, pruned to 168 experts and cut to three layers."""

    layers: int = 3
    dense_layers: int = 1
    hidden: int = 6144
    heads: int = 64
    q_rank: int = 2048
    kv_rank: int = 512
    dense_width: int = 12288
    expert_width: int = 2048
    experts: int = 168
    vocabulary: int = 154880

    quantization: Literal["nvfp4", "mixed", "fp8"] = "nvfp4"
    quantized_mtp: bool = False
    shared_indexers: bool = True
    spare_indexer_weights: bool = False
    uneven_scales: bool = False
    # It writes only words that are read back as the same tokens, as a trained model nearly always does.
    whole_words: bool = False

    def cut(self, ranks: int, of: int) -> "Design":
        """A narrower model, whose `ranks` ranks have the shapes that this one has on `of` ranks."""
        return replace(
            self,
            heads=self.heads * ranks // of,
            dense_width=self.dense_width * ranks // of,
            expert_width=self.expert_width * ranks // of,
            vocabulary=self.vocabulary * ranks // of,
        )

    @property
    def leading_indexers(self) -> int:
        """The real model has three. A model of three layers keeps one, so that the others share it."""
        return min(3, max(1, self.layers - 2))

    def runs_indexer(self, layer: int) -> bool:
        since = max(layer - self.leading_indexers + 1, 0)
        return not self.shared_indexers or layer == self.layers or since % INDEX_EVERY == 0

    def storage(self, layer: int, part: Literal["attention", "dense", "shared", "experts"]) -> str:
        """How a part's matrices are stored: bf16, nvfp4, fp8 with one scale, or fp8-block."""
        if self.quantization == "fp8":
            return "fp8-block"
        if part == "experts" and (layer < self.layers or self.quantized_mtp):
            return "nvfp4"
        return "fp8" if (self.quantization, part) == ("mixed", "dense") else "bf16"


SHAPES = {
    "nvfp4": Design(),
    "mixed": Design(quantization="mixed"),
    "fp8": Design(quantization="fp8", experts=256),
    "requantized": Design(quantized_mtp=True, spare_indexer_weights=True, uneven_scales=True),
    "uniform": Design(quantized_mtp=True, shared_indexers=False),
}
