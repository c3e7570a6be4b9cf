"""Give a layer whose NVFP4 experts run on Marlin the subclass that has kiln's kernels."""

from typing import Any

from kiln_vllm.features.decode_moe.experts import Sm90Experts, switched_on
from kiln_vllm.upstream import NvFp4MoeBackend, RoutedExperts


class Layer(RoutedExperts):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        is_marlin = getattr(self.quant_method, "nvfp4_backend", None) == NvFp4MoeBackend.MARLIN
        for feature in switched_on():
            if feature.suits(None if is_marlin else "the experts are not NVFP4 on Marlin"):
                self.quant_method.experts_cls = Sm90Experts
