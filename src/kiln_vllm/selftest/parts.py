"""Hold each part of the served model to float32, on the very inputs that the server gave it.

So an error does not carry over into the next part, and the one that is off can be named. A close choice of an
expert or a token is judged as a choice, and the server's is then taken.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from kiln.errors import KilnError
from kiln_vllm.doctor.finding import Finding
from kiln_vllm.selftest.answers import SEND_LOG
from kiln_vllm.selftest.reference import Reference
from kiln_vllm.selftest.server import Server

# The server must be started with these.
ARGS = ("--worker-extension-cls=kiln_vllm.selftest.recorder.Recorder",)
ENV = {"VLLM_SERVER_DEV_MODE": "1"}

# Over twice the indexer's choice, and longer than any arm's graphs.
PROMPT = 4500


@dataclass(frozen=True)
class _Limit:
    what: str
    in_bf16: float
    quantized: float


_LIMITS = {
    "norms": _Limit("relative error", 0.02, 0.02),
    "indexer": _Limit("of the tokens chosen are others than float32's", 0.05, 0.1),
    "attention": _Limit("relative error", 0.04, 0.25),
    "router": _Limit("error in a logit, a choice or a weight", 1e-4, 1e-4),
    "experts": _Limit("relative error", 0.02, 0.3),
    "mlp": _Limit("relative error", 0.02, 0.3),
}


def record(server: Server, prompt: list[int], path: Path) -> list[int]:
    """The prompt, and the token that the server put after it."""
    server.post("/collective_rpc", method="kiln_record")
    options = {"max_tokens": 1, "temperature": 0, "return_token_ids": True, "cache_salt": "recorded"}
    [choice] = server.post("/v1/completions", prompt=prompt, **options)["choices"]
    server.post("/collective_rpc", method="kiln_save", args=[str(path)])
    return [*prompt, *choice["token_ids"]]


def check(
    path: Path, tokens: Sequence[int], reference: Reference, quantized: bool
) -> Iterator[tuple[str, Finding]]:
    comparison = _Comparison(reference, load_file(path, reference.device))
    comparison.run(tokens)
    for part, limit in _LIMITS.items():
        if not (errors := comparison.errors[part]):
            continue
        allowed = limit.quantized if quantized else limit.in_bf16
        if off := [f"{error:.2g} in {place}" for place, error in errors.items() if not error <= allowed]:
            yield part, Finding("fail", f"{limit.what}: {', '.join(off)}; {allowed:g} is allowed", SEND_LOG)
        else:
            yield part, Finding("ok", f"at most {max(errors.values()):.2g} {limit.what}")
    yield "ranges", Finding("ok", "\n".join(comparison.ranges.lines()))


class _Ranges(dict[str, list[float]]):
    def add(self, what: str, values: torch.Tensor) -> None:
        self.setdefault(what, []).extend(each.item() for each in values.float().aminmax())

    def lines(self) -> list[str]:
        return [f"{what}: {min(values):.3g} to {max(values):.3g}" for what, values in self.items()]


class _Comparison:
    def __init__(self, reference: Reference, recorded: Mapping[str, torch.Tensor]) -> None:
        self.reference, self.ranges = reference, _Ranges()
        self.errors: dict[str, dict[str, float]] = defaultdict(dict)
        self.layers: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in recorded.items():
            number, _, what = name.partition(".")
            self.layers[int(number)][what] = tensor.float() if tensor.is_floating_point() else tensor.long()

    def run(self, tokens: Sequence[int]) -> None:
        reference, x = self.reference, self.reference.embed(tokens[:-1])
        if any(len(self.layers[n].get("attention_in", ())) != len(x) for n in range(reference.layers)):
            raise KilnError(
                f"a prompt of {len(x)} tokens ran in CUDA graphs or padded, where its parts are hidden"
            )
        for number, got in sorted(self.layers.items()):
            name, place = f"model.layers.{number}", f"layer {number}"
            if number == reference.layers:
                x, place = reference.draft_input(x, tokens[1:]), "the draft"
            if reference.indexers[number]:
                seen = self._indexer(got, f"{name}.self_attn", place)
            self._compare("norms", place, got["attention_in"], reference.norm(x, f"{name}.input_layernorm"))
            exact = reference.attend(got["attention_in"], seen, f"{name}.self_attn")
            self._compare("attention", place, got["attention_out"], exact)
            x = x + got["attention_out"]
            if len(got["mlp_in"]) < len(x):  # the draft may compute experts for the last token alone
                x, got = x[-1:], {what: rows[-1:] for what, rows in got.items()}
            exact = reference.norm(x, f"{name}.post_attention_layernorm")
            self._compare("norms", f"{place} after attention", got["mlp_in"], exact)
            self._feed_forward(got, f"{name}.mlp", place)
            x = x + got["mlp_out"]
            self.ranges.add("the residual", x)

    def _compare(self, part: str, place: str, served: torch.Tensor, exact: torch.Tensor) -> None:
        """Token by token, or a massive activation would outweigh all others."""
        errors = (served - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-20)
        self.errors[part][place] = errors.square().mean().sqrt().item()

    def _indexer(self, got: Mapping[str, torch.Tensor], name: str, place: str) -> torch.Tensor:
        """Returns what the server attended to. Up to the indexer's count that is every earlier token."""
        x, kept = got["attention_in"], self.reference.config["index_topk"]
        exact, selected = self.reference.select(x, name), got["selected"][kept:]
        seen = exact.clone()
        seen[kept:].zero_().scatter_(1, selected.clamp(0, len(x) - 1), True)
        self.errors["indexer"][place] = ((exact & ~seen)[kept:].sum() / selected.numel()).item()
        latent = self.reference.linear(x, f"{name}.kv_a_proj_with_mqa")[
            :, : self.reference.config["kv_lora_rank"]
        ]
        self.ranges.add("the mean square of a token's latent, before its norm", latent.square().mean(1))
        return seen

    def _feed_forward(self, got: Mapping[str, torch.Tensor], name: str, place: str) -> None:
        reference, x = self.reference, got["mlp_in"]
        if "chosen" not in got:
            self._compare("mlp", place, got["mlp_out"], reference.mlp(x, name))
            return
        logits, exact = got["logits"], reference.router_logits(x, name)
        chosen = got["chosen"].clamp(0, logits.shape[1] - 1)
        scores = reference.biased_scores(logits, name)
        errors = (
            (logits - exact).norm() / exact.norm(),
            (
                scores.topk(chosen.shape[1]).values - scores.gather(1, chosen).sort(descending=True).values
            ).max(),
            (got["weights"] - reference.route_weights(logits.double(), chosen)).abs().max().float(),
        )
        self.errors["router"][place] = torch.stack(errors).max().item()
        self._compare("experts", place, got["mlp_out"], reference.experts(x, chosen, got["weights"], name))

        self.ranges.add("the router's bias", reference.load(f"{name}.gate")["e_score_correction_bias"])
        self.ranges.add("the chosen experts' logits", logits.gather(1, chosen))
        if len(x) > 1:
            quiet = logits.gather(1, chosen).amax(1) < -10
            self.ranges.add("the share of tokens whose chosen logits are all under -10", quiet.float().mean())
            load = chosen.flatten().bincount().max() * logits.shape[1] / chosen.numel()
            self.ranges.add("the busiest expert's load over the mean", load)
        down = reference.load(f"{name}.experts.{chosen[0, 0]}.down_proj")
        if "weight_scale_2" in down:
            self.ranges.add("one expert's block scales", down["weight_scale"])
