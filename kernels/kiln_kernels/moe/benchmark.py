"""Times vLLM's whole NVFP4 expert layer through kiln, Marlin and Humming, and checks each in float64.

Exits with 1 if kiln is slower than either, or its error is over 1.1 times Marlin's.
"""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kiln_kernels import _options, _plot, _timing, moe
from kiln_kernels.moe import _synthetic

if TYPE_CHECKING:
    from kiln_kernels.moe._layers import Layer

_SCHEMA = 1
_MAX_ERROR_RATIO = 1.1
_HIDDEN, _TOP_K = 6144, 8
_BACKENDS = ("kiln", "marlin", "humming")

# Calls in one graph, each with routes of its own. Even at one token they read several times the L2 cache.
_CALLS = 8

_Row = dict[str, Any]


class _Ceilings(NamedTuple):
    bytes_per_us: int
    flop_per_us: int


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m kiln_kernels.moe.benchmark", description=__doc__)
    add = parser.add_argument
    add(
        "--tokens",
        type=lambda text: _options.token_counts(text, moe.MAX_PREFILL_TOKENS),
        default="1,4,16,40,64,128,256,257,512,1024,2048,4096,8192",
        help="such as 4,40 or 1-64 (default: %(default)s)",
    )
    add("--experts", type=int, nargs="+", choices=[168, 256], default=[168], help="(default: 168)")
    add("--tp", type=int, nargs="+", choices=[4, 8], default=[4], help="time one rank's share (default: 4)")
    routings = _synthetic.ROUTINGS
    add("--routing", nargs="+", choices=routings, default=routings, help="real is GLM-5.2's (default: all)")
    add("--no-humming", action="store_true", help="skip Humming, which compiles as it goes")
    add("--rounds", type=_options.rounds, default=15, help="replays to take the median of (default: 15)")
    add("--out", type=_options.folder, metavar="DIR", help="write moe.json and moe.svg here")
    return parser.parse_args(argv)


def _load_layers(experts: _synthetic.Experts, humming: bool, skipped: dict[str, str]) -> dict[str, "Layer"]:
    from kiln_kernels.moe import _layers

    layers = {backend: _layers.load(backend, experts, _TOP_K) for backend in ("kiln", "marlin")}
    if humming:
        # It is compiled at run time, which can fail in many ways that say nothing about the other two.
        try:
            layer = _layers.load("humming", experts, _TOP_K)
            ids, weights = _synthetic.random_routes(1, len(experts.down.codes), _TOP_K, "uniform")
            layer(torch.zeros(1, _HIDDEN, dtype=torch.bfloat16, device="cuda"), weights, ids)
            layers["humming"] = layer
        except Exception as error:
            skipped["humming"] = f"{type(error).__name__}: {error}"
            print(f"warning: Humming does not run here: {skipped['humming']}", file=sys.stderr)
    return layers


def _measure(
    layers: dict[str, "Layer"],
    experts: _synthetic.Experts,
    tokens: int,
    routing: str,
    ceilings: _Ceilings,
    rounds: int,
) -> _Row:
    x = torch.randn(tokens, _HIDDEN, dtype=torch.bfloat16, device="cuda")
    routes = [
        _synthetic.random_routes(tokens, len(experts.down.codes), _TOP_K, routing) for _ in range(_CALLS)
    ]
    ids, weights = routes[0]
    reference = experts.reference(x, ids, weights)
    # These calls also grow vLLM's scratch buffer, which must not move once a graph has been captured.
    errors = {
        name: _timing.relative_error(layer(x, weights, ids), reference) for name, layer in layers.items()
    }

    def calls(layer: "Layer") -> None:
        for ids, weights in routes:
            layer(x, weights, ids)

    graphs = {name: _timing.capture(functools.partial(calls, layer)) for name, layer in layers.items()}
    hit = statistics.mean(len(ids.unique()) for ids, _ in routes)
    operations = 2 * tokens * _TOP_K * experts.weights_each()
    return {
        "routing": routing,
        "tokens": tokens,
        "experts_hit": hit,
        "floor_us": max(
            hit * experts.bytes_each() / ceilings.bytes_per_us, operations / ceilings.flop_per_us
        ),
        "us": {name: time / _CALLS for name, time in _timing.time_graphs(graphs, rounds).items()},
        "error": errors,
    }


def _title(row: _Row) -> str:
    return f"{row['experts']} experts, TP{row['tp']}, {row['routing']}"


def _faults(row: _Row) -> Iterator[str]:
    case, times, errors = f"{_title(row)}, {row['tokens']} tokens", row["us"], row["error"]
    for name in _BACKENDS[1:]:
        if name in times and times["kiln"] > times[name]:
            yield f"{case}: kiln takes {times['kiln']:.1f} us, and {name.title()} {times[name]:.1f}"
    if not errors["kiln"] <= _MAX_ERROR_RATIO * errors["marlin"]:
        yield f"{case}: kiln has an error of {errors['kiln']:.3g}, and Marlin {errors['marlin']:.3g}"


_HEADER = (
    f"{'':26}{'tokens':>7}{'floor':>8}{'kiln':>8}{'Marlin':>8}{'Humming':>8}"
    f"{'x Marlin':>10}{'x Humming':>10}{'error / Marlin':>16}"
)


def _line(row: _Row) -> str:
    times = row["us"]
    cells = [f"{_title(row):26}{row['tokens']:7}{row['floor_us']:8.1f}"]
    cells += [f"{times[name]:8.1f}" if name in times else f"{'-':>8}" for name in _BACKENDS]
    cells += [
        f"{times[name] / times['kiln']:10.2f}" if name in times else f"{'-':>10}" for name in _BACKENDS[1:]
    ]
    return "".join(cells) + f"{row['error']['kiln'] / row['error']['marlin']:16.2f}"


def _chart(gpu: object, rows: list[_Row]) -> str:
    panels: dict[str, dict[str, dict[int, float]]] = {}
    for row in rows:
        for name, time in {**row["us"], _plot.FLOOR: row["floor_us"]}.items():
            panels.setdefault(_title(row), {}).setdefault(name, {})[row["tokens"]] = time
    return _plot.svg(f"NVFP4 expert layer, {gpu}", panels)


def main(argv: list[str] | None = None) -> int:
    args = _parse_arguments(argv)
    _timing.require_hopper("moe")
    from kiln_kernels.moe import _layers  # vLLM takes long to import, so a mistake is reported first

    torch.manual_seed(0)
    machine = _timing.machine("moe")
    ceilings = _Ceilings(round(_timing.memory_bandwidth()), round(_timing.matrix_rate()))
    rows: list[_Row] = []
    skipped: dict[str, str] = {}
    rates = f"{ceilings.bytes_per_us / 1e6:.2f} TB/s, {ceilings.flop_per_us / 1e6:.0f} TFLOP/s"
    print(f"{machine['gpu']}, {rates}; microseconds per layer\n{_HEADER}")
    with _layers.serving():
        for count, tp in ((count, tp) for count in args.experts for tp in args.tp):
            experts = _synthetic.random_experts(count, _HIDDEN, 2048 // tp)
            layers = _load_layers(experts, not args.no_humming, skipped)
            for routing, tokens in ((name, tokens) for name in args.routing for tokens in args.tokens):
                row = _measure(layers, experts, tokens, routing, ceilings, args.rounds)
                rows.append({"experts": count, "tp": tp, **row})
                print(_line(rows[-1]), flush=True)

    found = [fault for row in rows for fault in _faults(row)]
    if args.out:
        report = {"schema": _SCHEMA, **machine, **ceilings._asdict(), "rounds": args.rounds}
        report |= {"skipped": skipped, "results": rows, "faults": found}
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "moe.json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
        (args.out / "moe.svg").write_text(_chart(machine["gpu"], rows), encoding="utf-8")
    for fault in found:
        print(f"error: {fault}", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
