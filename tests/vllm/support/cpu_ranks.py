"""Run a function on each tensor-parallel rank, as CPU processes that talk over loopback."""

import faulthandler
import gc
import multiprocessing
import queue
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch

from tests.vllm.support.glm_in_vllm import cpu_rank

PATIENCE = 120


def on_each_rank(config, function):
    """Each rank's result. The ranks are forked, so that none has to import vLLM again.

    A fork of this process can inherit a lock that one of its threads held. So ranks that hang are started
    once more, and a hang that is the function's own comes again.
    """
    try:
        return _on_forks(config, function)
    except queue.Empty:
        warnings.warn("the ranks hung, and were started again", stacklevel=2)
        return _on_forks(config, function)


def _on_forks(config, function):
    context = multiprocessing.get_context("fork")
    outcomes = context.Queue()

    def main(rank, store):
        gc.freeze()  # freeing the parent's objects here could wait for threads that are not here
        torch.set_num_threads(1)
        faulthandler.dump_traceback_later(PATIENCE - 10, file=sys.__stderr__)
        try:
            with cpu_rank(config, rank, store):
                outcomes.put((rank, function(), None))
                torch.distributed.barrier()
        except BaseException:
            outcomes.put((rank, None, traceback.format_exc()))

    size = config.parallel_config.tensor_parallel_size
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [context.Process(target=main, args=(rank, Path(scratch, "store"))) for rank in range(size)]
        for process in ranks:
            process.start()
        try:
            results = {}
            while len(results) < size:
                rank, results[rank], failure = outcomes.get(timeout=PATIENCE)
                assert failure is None, failure
            return [results[rank] for rank in range(size)]
        finally:
            for process in ranks:
                process.kill()
                process.join()
