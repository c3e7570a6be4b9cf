"""The model runner's own `sample`, sharded and not, on four CPU ranks.

Triton's interpreter runs vLLM's kernels for the shard plan, the verification and the gather.
"""

import dataclasses
from types import SimpleNamespace

import numpy as np
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.batch_shard import BatchSharder, batch_sharded_sampling_enabled
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from tests.vllm.support.cpu_ranks import on_each_rank
from tests.vllm.support.glm_in_vllm import build, engine_config, fill_head, write_config

VOCABULARY, SLOTS, STEP = 1000, 64, 4
CPU = torch.device("cpu")


def decode_batch(requests, input_ids):
    tokens = requests * STEP
    slots = torch.randperm(SLOTS, generator=torch.Generator().manual_seed(3))[:requests]
    starts = torch.arange(0, tokens + 1, STEP, dtype=torch.int32)
    lengths = torch.full((requests,), 100, dtype=torch.int32)
    known = {
        "req_ids": [f"request-{slot}" for slot in slots.tolist()],
        "num_reqs": requests,
        "idx_mapping": slots,
        "idx_mapping_np": slots.numpy(),
        "expanded_idx_mapping": slots.repeat_interleave(STEP),
        "expanded_local_pos": torch.arange(STEP, dtype=torch.int32).repeat(requests),
        "num_draft_tokens": requests * (STEP - 1),
        "num_draft_tokens_per_req": np.full(requests, STEP - 1),
        "query_start_loc": starts,
        "seq_lens": lengths,
        "seq_lens_cpu_upper_bound": lengths,
        "input_ids": input_ids,
        "positions": torch.arange(96, 100).repeat(requests),
        "logits_indices": torch.arange(tokens),
        "cu_num_logits": starts,
        "cu_num_logits_np": starts.numpy(),
    }
    return InputBatch(**{field.name: known.get(field.name) for field in dataclasses.fields(InputBatch)})


class Verifier:
    """Top-p 0.95 at temperature 1, then vLLM's rejection sampling. Keeps the logits that it was given."""

    def __call__(self, logits, batch, draft_logits):
        self.logits = {
            name: rows.tolist() for name, rows in zip(batch.req_ids, logits.split(STEP), strict=True)
        }
        sampled, count = rejection_sample(
            apply_top_k_top_p_pytorch(logits.float(), None, torch.full((len(logits),), 0.95)),
            None,
            batch.input_ids[batch.logits_indices],
            batch.cu_num_logits,
            batch.positions[batch.logits_indices],
            batch.idx_mapping,
            batch.expanded_idx_mapping,
            batch.expanded_local_pos,
            temperature=torch.ones(SLOTS),
            seed=torch.arange(SLOTS),
            num_speculative_steps=STEP - 1,
        )
        return SamplerOutput(sampled, None, None, count, STEP - count)


def sample(model, states, batch, sharded):
    verifier = Verifier()
    verifier.logits = {}
    runner = SimpleNamespace(
        model=model,
        model_state=SimpleNamespace(compute_sample_logits=model.compute_logits),
        batch_sharder=BatchSharder(SLOTS, STEP, CPU, False) if sharded else None,
        sampler=SimpleNamespace(compute_nans=False, get_logprobs_dims=lambda slots: None),
        rejection_sampler=verifier,
        speculator=SimpleNamespace(draft_logits=None),
        vocab_size=VOCABULARY,
        masked_token_ids=None,
        device=CPU,
    )
    output, counts, _ = GPUModelRunner.sample(runner, states, batch, None)
    tokens = [
        row[:count] for row, count in zip(output.sampled_token_ids.tolist(), counts.tolist(), strict=True)
    ]
    return SimpleNamespace(tokens=tokens, logits=verifier.logits)


def test_each_rank_verifies_its_share_and_the_tokens_are_the_same(tmp_path):
    folder = write_config(tmp_path, vocab_size=VOCABULARY, num_hidden_layers=4)
    config = engine_config(folder, arm="sharded-sampling")
    # With three requests, one rank has nothing to sample.
    shares = {10: [3, 3, 2, 2], 3: [1, 1, 1, 0]}

    def both_ways():
        model = build(config)
        assert batch_sharded_sampling_enabled(config, model)
        fill_head(model.lm_head, seed=1)
        results = {}
        for requests in shares:
            states = torch.randint(-2, 3, (requests * STEP, 6144), generator=torch.Generator().manual_seed(2))
            states = (states / 8).bfloat16()
            # Each draft is the likeliest token, so some are accepted and some are not.
            batch = decode_batch(requests, model.compute_logits(states).argmax(-1).roll(1))
            results[requests] = [sample(model, states, batch, sharded) for sharded in (False, True)]
        return results

    ranks = on_each_rank(config, both_ways)
    for requests, share in shares.items():
        expected = ranks[0][requests][0]
        sharded = [rank[requests][1] for rank in ranks]
        assert [result.tokens for result in sharded] == [expected.tokens] * 4
        assert [len(result.logits) for result in sharded] == share
        assert {name: rows for result in sharded for name, rows in result.logits.items()} == expected.logits
    assert len(set(map(len, ranks[0][10][0].tokens))) > 1, "drafts should be both accepted and rejected"
