"""GLM-4's draft model, with the method that use_local_argmax_reduction calls."""

import torch

from kiln_vllm.upstream import Glm4MoeMTP


class Draft(Glm4MoeMTP):
    def get_top_tokens(self, hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        """The argmax of `compute_logits`, without gathering the vocabulary."""
        model = self.model
        index = model.mtp_start_layer_idx + spec_step_idx % model.num_mtp_layers
        return model.logits_processor.get_top_tokens(model.layers[str(index)].shared_head.head, hidden_states)
