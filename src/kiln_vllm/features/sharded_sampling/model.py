"""GLM-5.2, with the method that batch-sharded sampling calls."""

import torch

from kiln_vllm.upstream import DeepseekV32ForCausalLM


class Model(DeepseekV32ForCausalLM):
    def compute_logits_local(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """This rank's slice of the vocabulary."""
        return self.logits_processor(self.lm_head, hidden_states, skip_gather=True)
