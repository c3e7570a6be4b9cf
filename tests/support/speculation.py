"""Speculative decoding by vLLM's own sampling kernels, of a Markov chain whose distribution is known.

A model is a list of chances: that the next token is 0, 1, 2, 3 or 4 places after the last, in a ring of five.
So the moves in a sound server's replies are independent draws from the target's list, cut to top-p.
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p, apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils as kernels
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

TOP_P = 0.95
TARGET = (0.45, 0.30, 0.14, 0.08, 0.03)
NUCLEUS = torch.tensor(TARGET[:4], dtype=torch.float64) / 0.97
RING = len(TARGET)
DRAFTS = {
    "close": (0.35, 0.40, 0.10, 0.05, 0.10),
    "poor": (0.50, 0.03, 0.02, 0.20, 0.25),
    "always cut by top-p": (0.05, 0.05, 0.05, 0.05, 0.80),
}
# A sound sampler falls below this for about one seed in a thousand.
CHANCE = 1e-3


def prepare_the_interpreter(monkeypatch):
    """Triton's interpreter has no libdevice, and spends over half its time on two things not needed here."""
    call, builder = interpreter.InterpretedFunction.__call__, interpreter.interpreter_builder

    def call_directly(self, *args, **kwargs):
        # The launch has put the interpreter behind `tl`, which each call would do again.
        is_ready = self.fn.__globals__.get("tl") is tl
        return self.rewrite()(*args, **kwargs) if is_ready else call(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_directly)
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(kernels, "tldevice", SimpleNamespace(log1p=lambda x: tl.log(1 + x)))


def resample_wrongly(monkeypatch):
    """Draw a rejected token's replacement as if the drafts were greedy."""
    kernel = kernels._resample_kernel

    class Wrong:
        def __getitem__(self, grid):
            return lambda *args, **options: kernel[grid](*args, **options | {"HAS_DRAFT_LOGITS": False})

    monkeypatch.setattr(kernels, "_resample_kernel", Wrong())


@dataclass
class Replies:
    moves: torch.Tensor  # a row for each request
    tokens_a_step: float

    def chance(self):
        """Of a fit this bad, by a chi-squared test of single moves and one of pairs."""
        if (self.moves >= len(NUCLEUS)).any():
            return 0.0
        pairs = (self.moves[:, 0::2] * len(NUCLEUS) + self.moves[:, 1::2], torch.outer(NUCLEUS, NUCLEUS))
        return min(1.0, 2 * min(_fit(self.moves, NUCLEUS), _fit(*pairs)))


def _fit(draws, chances):
    expected = chances.flatten() * draws.numel()
    seen = draws.flatten().bincount(minlength=len(expected))
    statistic = ((seen - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(statistic.new_tensor((len(expected) - 1) / 2), statistic / 2))


class Decoder:
    """`spec` is vLLM's speculative config. The ring's tokens are spread over the vocabulary."""

    def __init__(self, spec, draft, requests, vocabulary=RING, device="cpu", seed=0):
        self.steps, self.requests, self.device = spec.num_speculative_tokens, requests, device
        self.spacing = vocabulary // RING
        # Top-p takes each row alone, so once is enough. The interpreter cannot run vLLM's kernel for it.
        target, self.draft = (self._logits(chances, vocabulary) for chances in (TARGET, draft))
        cut = apply_top_k_top_p_pytorch if device == "cpu" else apply_top_k_top_p
        self.target = cut(target, None, torch.full((RING,), TOP_P, device=device))
        draw = torch.Generator().manual_seed(seed)
        self.slots = torch.randperm(requests, generator=draw).to(device)
        self.seeds = torch.randint(-(2**62), 2**62, (requests,), generator=draw).to(device)
        self.temperature = torch.ones(requests, device=device)
        self.cache = None
        if spec.draft_sample_method == "probabilistic":
            shape = requests, self.steps, vocabulary
            self.cache = DraftLogitsCache(*shape, dtype=torch.float32, fill=0.0, device=device)
        self.speculator = SimpleNamespace(
            use_local_argmax_reduction=spec.use_local_argmax_reduction,
            get_draft_top_tokens=lambda last, _: self.draft[last // self.spacing].argmax(-1),
            compute_draft_logits=lambda last, _: self.draft[last // self.spacing],
            draft_watermarker=None,
            use_fp64_gumbel=False,
            _maybe_predict_acceptance=lambda *_: None,
        )
        sampler = SimpleNamespace(
            apply_sampling_params=lambda logits, *_: logits,
            sampling_states=SimpleNamespace(
                temperature=SimpleNamespace(gpu=self.temperature),
                draft_temperature=SimpleNamespace(gpu=self.temperature),
                seeds=SimpleNamespace(gpu=self.seeds),
            ),
            use_fp64_gumbel=False,
            may_mask_logits=np.ones(requests, dtype=bool),
            trace_replay_state=None,
        )
        self.verifier = RejectionSampler(sampler, spec, torch.device(device))

    def _logits(self, chances, vocabulary):
        table = torch.full((RING, vocabulary), -40.0)
        for last in range(RING):
            table[last, torch.arange(RING) * self.spacing] = torch.tensor(chances).log().roll(last)
        return table.to(self.device)

    def propose(self, last, position, slots):
        tokens = [last]
        for step in range(self.steps):
            state = slots, self.temperature, self.seeds, torch.tensor(step, device=self.device), self.cache
            tokens.append(
                DraftModelSpeculator.sample_draft(self.speculator, tokens[-1], position + step, *state)
            )
        return torch.stack(tokens, dim=1)

    def verify(self, tokens, position, slots):
        count, width = tokens.shape
        within = torch.arange(width, dtype=torch.int32, device=self.device)
        _, sampled, lengths = self.verifier._verify(
            self.target[tokens.flatten() // self.spacing],
            self.cache,
            tokens.flatten(),
            (position[:, None] + within).flatten(),
            torch.arange(count + 1, dtype=torch.int32, device=self.device) * width,
            slots,
            slots.cpu().numpy(),
            slots.repeat_interleave(width),
            within.repeat(count),
            None,
        )
        return [row[:length] for row, length in zip(sampled.tolist(), lengths.tolist(), strict=True)]

    def replies(self, length):
        """Each request's first `length` tokens, which must be even."""
        written, steps = [[0] for _ in range(self.requests)], 0
        while active := [number for number, tokens in enumerate(written) if len(tokens) <= length]:
            last = torch.tensor([written[number][-1] for number in active], device=self.device)
            position = torch.tensor([len(written[number]) for number in active], device=self.device)
            slots = self.slots[active]
            gained = self.verify(self.propose(last, position, slots), position, slots)
            for number, tokens in zip(active, gained, strict=True):
                written[number] += tokens
            steps += len(active)
        tokens = torch.tensor([tokens[: length + 1] for tokens in written])
        moves = (tokens // self.spacing).diff() % RING
        moves[tokens[:, 1:] % self.spacing != 0] = RING
        return Replies(moves, (sum(map(len, written)) - self.requests) / steps)
