"""A vLLM worker that puts every rank on GPU 0. The ranks take turns on it: this shows function, not speed."""

import os

from kiln_vllm.upstream import Worker


class SharingWorker(Worker):
    def init_device(self) -> None:
        # NCCL allows two ranks on one GPU if it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{self.rank}"
        self.parallel_config.assigned_physical_gpu_ids = [0] * self.parallel_config.world_size
        super().init_device()
