"""The flags that bear on whether a checkpoint can be served."""

from collections.abc import Sequence
from dataclasses import dataclass

from kiln.formats.flags import Flags

# With any of these vLLM reads other files, or reads them otherwise, than config.json says.
_REINTERPRETING = ("hf-overrides", "hf-config-path", "config-format", "quantization", "model-impl")
_FROM_SAFETENSORS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")


@dataclass(frozen=True)
class Serving:
    flags: Flags
    compiled_marlin: Sequence[str] | None  # the types of the image's Marlin, if kiln compiled it

    @property
    def ranks(self) -> int:
        return max(1, self.flags.number("tensor-parallel-size", 1))

    @property
    def stages(self) -> int:
        return max(1, self.flags.number("pipeline-parallel-size", 1))

    @property
    def drafts(self) -> bool:
        """Whether the checkpoint's own MTP layer is loaded."""
        settings = self.flags.get("speculative-config")
        return (
            isinstance(settings, dict) and "mtp" in str(settings.get("method")) and not settings.get("model")
        )

    @property
    def dtype(self) -> str | None:
        given = self.flags.get("dtype")
        return None if given in (None, "auto") else str(given)

    @property
    def cache_bytes(self) -> int:
        return 1 if "fp8" in str(self.flags.get("kv-cache-dtype")) else 2

    @property
    def marlin_types(self) -> Sequence[str] | None:
        """None unless the experts must run on the image's Marlin."""
        return self.compiled_marlin if self.flags.get("moe-backend") == "marlin" else None

    @property
    def reads_files(self) -> bool:
        usual = self.flags.get("load-format", "auto") in _FROM_SAFETENSORS
        return usual and not self.flags.get("hf-config-path") and self.flags.get("config-format") != "mistral"

    @property
    def obeys_config(self) -> bool:
        return not any(self.flags.get(name) not in (None, "auto") for name in _REINTERPRETING)
