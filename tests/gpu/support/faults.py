"""For --worker-cls: servers that compute something other than the model."""

from kiln_vllm.features.exact_router.router import Router
from kiln_vllm.selftest.one_gpu import SharingWorker
from kiln_vllm.upstream import DeepseekV32Indexer


class OldRouter(SharingWorker):
    def load_model(self, *args, **kwargs):
        del Router._compute_routing
        super().load_model(*args, **kwargs)


class WrongIndexer(SharingWorker):
    """Each head's query meets another head's weight."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        for module in self.get_model().modules():
            if isinstance(module, DeepseekV32Indexer):
                weight = module.wq_b.weight.data
                weight.copy_(weight.roll(module.head_dim, 0))
