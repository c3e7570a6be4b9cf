"""What a record says of its target: the model and the GPU that the image was built for."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from kiln.formats import schema
from kiln.formats.schema import Json


class _Stored(TypedDict):
    name: str
    model: str
    gpu: str
    capability: int
    memory: int | None
    log: dict[str, str]


@dataclass(frozen=True)
class Target:
    name: str
    model: str
    gpu: str  # for people, as in "H200"
    capability: int  # 90 is compute capability 9.0
    memory: int | None = None  # of one GPU, in bytes
    # A regular expression that the log must match, wanted of any arm that has all that its key names:
    # patches, --flag, --flag=value, VARIABLE=value and arm=NAME, with spaces between them.
    log: dict[str, str] = field(default_factory=dict)

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    def to_json(self) -> Json:
        return asdict(self)


# Records had no target while this was the only one. It describes those images, so it never changes.
IMPLIED = Target(
    name="glm-5.2-4xh200",
    model="GLM-5.2",
    gpu="H200",
    capability=90,
    memory=143771 << 20,
    log={
        "marlin-moe-sm90 --moe-backend=marlin": "Using Marlin compiled for sm_90",
        "VLLM_MARLIN_USE_ATOMIC_ADD=1": "Using atomic add in Marlin MoE",
        "VLLM_GLM52_SM90_FUSED_A_GEMM=1": "SM90 decode GEMM in use",
        "VLLM_GLM52_SM90_FUSED_MOE=1": "Using kiln's SM90 NVFP4 MoE kernel",
        "--tensor-parallel-size=4 VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm": (
            "Initialized FlashInfer Allreduce norm fusion workspace with backend=trtllm"
        ),
        "arm=attention-fp8": "FP8ScaledMMLinearKernel",
        "--enable-batch-sharded-sampling": "Batch-sharded sampling enabled",
    },
)
DEFAULT = IMPLIED.name


def of(record: Mapping[str, Any] | None) -> Target:
    """The target of a record, or of an image's profile.json."""
    if record is None or "target" not in record:
        return IMPLIED
    stored: Mapping[str, Any] = schema.typed(record["target"], _Stored, "the image's target")
    return Target(**{key: stored[key] for key in _Stored.__annotations__})
