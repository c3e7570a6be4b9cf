"""In the image, time a step's sampling at GLM-5.2's vocabulary, and its top-p beside FlashInfer's AIR top-p.

It also bounds what a top-p spread over four ranks could save. See docs/develop/performance.md.
"""

import argparse
import json

import torch
from decode import report
from decode.floor import DRAFTS
from decode.options import positive
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p, apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from kiln_kernels import _timing

VOCABULARY, TOP_P, RANKS = 154_880, 0.95, 4
# What an H200 can receive over NVLink, in bytes a microsecond.
LINK = 450e3
WORTH_BUILDING = 0.02
PHASE = "the phase"


class Step:
    """A step's logits, with the spread of the small GLM's, and drafts that are often right."""

    def __init__(self, requests, vocabulary):
        rows = requests * (DRAFTS + 1)
        self.logits = (4 * torch.randn(rows, vocabulary)).bfloat16()
        self.top_p = torch.full((rows,), TOP_P)
        self.slots, self.temperature = torch.arange(requests), torch.ones(requests)
        self.row_slots, self.positions = self.slots.repeat_interleave(DRAFTS + 1), torch.arange(rows)
        self.within = torch.arange(DRAFTS + 1, dtype=torch.int32).repeat(requests)
        self.starts = torch.arange(0, rows + 1, DRAFTS + 1, dtype=torch.int32)
        guessed = (self.logits + torch.randn_like(self.logits)).view(requests, DRAFTS + 1, vocabulary)
        self.tokens = guessed.argmax(-1).flatten().roll(1)
        self.passes = [(guessed[:, n].contiguous(), torch.tensor(n)) for n in range(DRAFTS)]
        self.cache = DraftLogitsCache(
            requests, DRAFTS, vocabulary, dtype=torch.bfloat16, fill=0.0, device=self.logits.device
        )

    def vllm_top_p(self):
        return apply_top_k_top_p(self.logits.float(), None, self.top_p)

    def air_top_p(self, deterministic):
        """As logits, which is what the verifier takes."""
        from flashinfer import sampling

        chances = sampling.softmax(self.logits.float())
        return sampling.top_p_renorm_probs(chances, self.top_p, deterministic).log_()

    def verify(self, logits, cache=None):
        batch = self.tokens, self.starts, self.positions, self.slots, self.row_slots, self.within
        block = cache is not None
        options = {"use_block_verification": block, "skip_masked_vocab_blocks": True}
        return rejection_sample(logits, cache, *batch, self.temperature, self.slots, DRAFTS, **options)

    def draft_and_verify_block(self):
        for logits, number in self.passes:
            cached = {"logits_cache": self.cache.values, "logits_cache_col": number}
            gumbel_sample(logits, self.slots, self.temperature, self.slots, self.slots, True, True, **cached)
        return self.verify(self.vllm_top_p(), self.cache)


def measure(requests, vocabulary, rounds):
    step = Step(requests, vocabulary)
    top_p = {
        "vLLM's top-p": step.vllm_top_p,
        # Each rank samples for itself, so only this one could serve on four.
        "AIR top-p, deterministic": lambda: step.air_top_p(True),
        "AIR top-p": lambda: step.air_top_p(False),
    }
    by_sorting = apply_top_k_top_p_pytorch(step.logits.float(), None, step.top_p).softmax(-1)
    for name, cut in top_p.items():
        # They may differ over tokens that tie at the threshold.
        if not (moved := float((cut().softmax(-1) - by_sorting).abs().sum(-1).max()) / 2) < 0.02:
            raise SystemExit(f"error: {name} moves {moved:.3f} of a row's probability, against a sort")
    work = top_p | {
        PHASE: lambda: step.verify(step.vllm_top_p()),
        "the phase with deterministic AIR": lambda: step.verify(step.air_top_p(True)),
        "the phase in block-verification": step.draft_and_verify_block,
    }
    times = _timing.time_graphs({name: _timing.capture(each) for name, each in work.items()}, rounds)
    return {"requests": requests, "us": times, "gathered_bytes": step.logits.nbytes * (RANKS - 1) // RANKS}


def most_saved_us(row, gather_us):
    """As if it took no time itself, and did away with the all-gather of the logits and all of the phase."""
    return row["us"][PHASE] + (gather_us or row["gathered_bytes"] / LINK)


def markdown(results):
    rows = results["results"]
    counts = [f"{row['requests']} request{'s' * (row['requests'] > 1)}" for row in rows]
    times = {name: [f"{row['us'][name]:.0f}" for row in rows] for name in rows[0]["us"]}
    bound = {
        "microseconds": [f"{row['most_saved_us']:.0f}" for row in rows],
        f"{WORTH_BUILDING:.0%} of a step of, in ms": [
            f"{row['most_saved_us'] / WORTH_BUILDING / 1e3:.1f}" for row in rows
        ],
    }
    gather = "as given" if results["gather_us"] else "at NVLink's full rate, which a real one does not reach"
    title = f"Microseconds on {results['gpu']}, at a vocabulary of {results['vocabulary']:,}"
    saving = f"The most that a distributed top-p could save, with the all-gather {gather}"
    return "\n".join([report.table(title, counts, times, "work"), report.table(saving, counts, bound, "as")])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--requests", type=positive(int), nargs="+", default=[1, 10, 64], help="default: %(default)s")
    add("--vocabulary", type=positive(int), default=VOCABULARY, help="default: %(default)s")
    add("--rounds", type=positive(int), default=15, help="default: %(default)s")
    add("--gather-us", type=positive(float), nargs="+", help="the logits' all-gather, for each of --requests")
    add("--json", action="store_true", help="print every measurement as JSON")
    args = parser.parse_args(argv)
    if args.gather_us and len(args.gather_us) != len(args.requests):
        parser.error(f"--gather-us needs {len(args.requests)} times, one for each of --requests")
    torch.manual_seed(0)
    with gpu() as device:
        rows = [measure(requests, args.vocabulary, args.rounds) for requests in args.requests]
    for row, gather_us in zip(rows, args.gather_us or [None] * len(rows), strict=True):
        row["most_saved_us"] = most_saved_us(row, gather_us)
    results = {
        "schema": 1,
        "gpu": torch.cuda.get_device_name(device),
        "vocabulary": args.vocabulary,
        "gather_us": args.gather_us,
        "results": rows,
    }
    print(json.dumps(results, indent=2) if args.json else markdown(results))


def gpu():
    if not torch.cuda.is_available():
        raise SystemExit("error: no CUDA GPU is visible; a container needs `--gpus all`")
    return torch.device("cuda", 0)


if __name__ == "__main__":
    main()
