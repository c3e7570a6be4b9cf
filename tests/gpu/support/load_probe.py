"""A vLLM worker that loads the model, writes what it then holds into $KILN_PROBE_FOLDER, and exits."""

import json
import os
import time
from pathlib import Path

import torch
from vllm.distributed import get_world_group

from kiln_vllm.selftest.one_gpu import SharingWorker

_PIECE = 1 << 24


def checksums(models):
    """Sums of each parameter's bytes times random odd numbers, modulo 2**64. They are made on the GPU."""
    factors = torch.randint(1 << 62, (_PIECE,), generator=torch.Generator().manual_seed(0)).cuda() * 2 + 1
    found = {}
    for role, model in models.items():
        for name, parameter in model.named_parameters():
            pieces = parameter.data.contiguous().view(-1).view(torch.uint8).split(_PIECE)
            sums = torch.stack([(factors[: len(piece)] * piece.cuda()).sum() for piece in pieces])
            found[f"{role} {name}"] = (
                f"{parameter.dtype} {list(parameter.shape)} {hash(tuple(sums.tolist()))}"
            )
    return found


class Worker(SharingWorker):
    def load_model(self, *args, **kwargs):
        folder = Path(os.environ["KILN_PROBE_FOLDER"])
        while not (folder / "go").exists():
            time.sleep(0.1)
        free, began = torch.cuda.mem_get_info()[0], time.monotonic()
        super().load_model(*args, **kwargs)
        facts = {
            "seconds": time.monotonic() - began,
            "gpu_bytes": free - torch.cuda.mem_get_info()[0],
            "torch_bytes": torch.cuda.memory_reserved(),
            "parameters": checksums({"target": self.get_model(), "draft": self.get_draft_model()}),
        }
        (folder / f"rank-{self.rank}.json").write_text(json.dumps(facts))
        get_world_group().barrier()
        os._exit(0)
