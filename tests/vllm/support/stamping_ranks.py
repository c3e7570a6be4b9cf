"""An executor for vLLM's real engine, whose ranks have real KV caches and connectors, and no model.

In place of keys and values, a token's row in each layer gets a stamp of all the tokens that it depends on.
Whenever a request starts from cached tokens, every byte of them must hold the right stamp on every rank.
"""

import copy
import ctypes
import itertools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.kv_offload.cpu import shared_offload_region, spec
from vllm.v1.kv_offload.cpu.platforms import cuda
from vllm.v1.kv_offload.tiering import spec as tiering
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu import kv_connector
from vllm.v1.worker.utils import allocate_kv_cache

REJECTED = 255


def stand_in_for_cuda(monkeypatch, shared_memory, ranks):
    """The CPU copies, between the addresses that vLLM gives."""

    def copy_blocks(sources, targets, sizes, **_):
        for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(target, source, size)

    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.accelerator, "current_stream", mock.Mock)
    monkeypatch.setattr(cuda.ops, "swap_blocks_batch", copy_blocks)
    monkeypatch.setattr(cuda.CudaRuntime, "register_host", lambda *_: False)
    monkeypatch.setattr(torch, "Event", lambda **_: mock.Mock(elapsed_time=lambda _: 1.0))
    monkeypatch.setattr(shared_offload_region, "SHM_PATH", str(shared_memory))
    monkeypatch.setattr(spec, "_all_workers_barrier", threading.Barrier(ranks, timeout=120).wait)
    monkeypatch.setattr(tiering, "_reject_workers_across_nodes", lambda: None)


def stamps(tokens):
    return torch.tensor(list(itertools.accumulate(tokens, lambda past, token: (31 * past + token) % 101)))


def done(value):
    future = Future()
    future.set_result(value)
    return future


class StampingRanks(mock.MagicMock):
    """What an executor is asked besides these has no effect here."""

    def _get_child_mock(self, **kwargs):
        return mock.MagicMock(**kwargs)

    def holding(self, config, layers, layouts, blocks):
        self.config, self.layers, self.requests = config, layers, {}
        self.size = config.parallel_config.tensor_parallel_size
        self.cached = self.wrong = 0
        self.get_kv_cache_layer_configs.return_value = [layers] * self.size
        self.get_supported_kv_cache_layouts.return_value = [layouts] * self.size
        self.block_bytes = sum(layer.spec.page_size_bytes for layer in layers.values())
        self.determine_available_memory.return_value = [blocks * self.block_bytes] * self.size
        self.get_kv_connector_handshake_metadata.return_value = []
        self.take_draft_token_ids.return_value = None
        self.aggregator = None
        return self

    def initialize_from_config(self, cache_configs):
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        self.caches = [allocate_kv_cache(each, torch.device("cpu"), layout) for each in cache_configs]
        self.connectors = [kv_connector.NO_OP_KV_CONNECTOR] * self.size
        if self.config.kv_transfer_config is None:
            return
        own = threading.local()

        def connect(rank):
            config = copy.copy(self.config)
            config.parallel_config = copy.copy(config.parallel_config)
            config.parallel_config.rank = rank
            own.connector = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, cache_configs[rank]
            )
            return kv_connector.ActiveKVConnector(config, cache_configs[rank], self.caches[rank], None)

        # Together, since they wait for each other as they map the host's memory.
        with (
            mock.patch.object(kv_connector, "get_kv_transfer_group", lambda: own.connector),
            ThreadPoolExecutor(self.size) as pool,
        ):
            ranks = [pool.submit(connect, rank) for rank in range(self.size)]
            # Only the first to arrive knows why the memory could not be had, and that may be any of them.
            if errors := [repr(rank.exception()) for rank in ranks if rank.exception()]:
                raise RuntimeError("\n".join(errors))
            self.connectors = [rank.result() for rank in ranks]

    def init_kv_output_aggregator(self, connector):
        self.aggregator = KVOutputAggregator.from_connector(connector, self.size)

    def execute_model(self, step, non_block=False):
        for connector in self.connectors:
            connector.handle_preemptions(step)
        if not step.total_num_scheduled_tokens:
            return done(self.gathered([connector.no_forward(step) for connector in self.connectors]))
        for connector in self.connectors:
            connector.pre_forward(step)
        for new in step.scheduled_new_reqs:
            [blocks] = new.block_ids
            request = SimpleNamespace(tokens=list(new.prefill_token_ids), blocks=list(blocks))
            request.computed = new.num_computed_tokens
            self.requests[new.req_id] = request
            self.cached += request.computed
            self.wrong += sum(
                not (cache[place] == stamp).all()
                for cache, place, stamp in self.rows(request, 0, request.computed)
            )
        running = step.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            self.requests[name].blocks += blocks[0] if blocks else []
        self.step = step
        self.sampled = [
            self.forward(self.requests[name], count) for name, count in step.num_scheduled_tokens.items()
        ]
        return done(None)

    def forward(self, request, count):
        """A step accepts none, some or all of its drafts, by turns."""
        start, known = request.computed, len(request.tokens)
        drafts = max(0, start + count - known)
        gained = 0 if start + count < known else 1 + known % (drafts + 1)
        request.tokens += [100 + (known + n) % 7 for n in range(gained)]
        request.computed = min(start + count, len(request.tokens) - 1)
        for cache, place, stamp in self.rows(request, start, request.computed):
            cache[place] = stamp
        for cache, place, _ in self.rows(request, request.computed, start + count, stamped=False):
            cache[place] = REJECTED
        return request.tokens[known:]

    def rows(self, request, start, end, stamped=True):
        """For each rank and layer: its cache, where these tokens lie in it, and their stamps."""
        positions, size = torch.arange(start, end), self.config.cache_config.block_size
        place = torch.tensor(request.blocks)[positions // size], 0, positions % size
        marks = stamps(request.tokens)
        for caches in self.caches:
            for number, (name, layer) in enumerate(self.layers.items()):
                # The draft's row is made from the next token too.
                stamp = (marks[positions + layer.is_draft] + number + 1)[:, None].byte() if stamped else None
                yield caches[name].view(torch.uint8), place, stamp

    def sample_tokens(self, grammar, non_block=False):
        names, outputs = list(self.step.num_scheduled_tokens), []
        for connector in self.connectors:
            connector.finish_forward()
            output = ModelRunnerOutput(req_ids=names, sampled_token_ids=self.sampled)
            take = connector.transfer_results_taker()
            output.kv_connector_output = connector.post_forward(self.step.finished_req_ids)
            if take:
                take(output)
            outputs.append(output)
        return done(self.gathered(outputs))

    def gathered(self, outputs):
        return self.aggregator.aggregate(outputs) if self.aggregator else outputs[0]
