"""Measure a rollback's added time without service and how soon it begins, and how fast kiln hashes weights.

    PYTHONPATH=src:. python3 benchmarks/deploy.py

The floor is `podman stop` of one container followed at once by `podman start` of another that exists
already. A client outside times both gaps. Needs podman, docker-registry and openssl. Exits with 1 if a
target is missed.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.host.deploy.node import finish, opened, wait_for
from tests.host.support.registry import free_port

ADDED_SECONDS = 3
BEGIN_SECONDS = 10
HASHING_RATIO = 1.5
SHARDS, SHARD_MIB = 8, 128


def gap(node, switch):
    """Seconds from the old release's last answer to the new one's first, and the command's own seconds."""
    old = node.serving()
    began = last = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        switching = pool.submit(switch)
        while (now := node.serving()) in (old, None):
            last = time.perf_counter() if now else last
            if switching.done():
                switching.result()
            time.sleep(0.02)
        silent = time.perf_counter() - last
        switching.result()
    return silent, time.perf_counter() - began


def kiln(node, *words, **variables):
    status, said = finish(node.launch(*words, **variables))
    if status:
        sys.exit(said)


def by_hand(node, old, new):
    node.podman("stop", old)
    node.podman("start", new)


def rollbacks(node, repeats):
    node.store_site()
    images = [node.release("A", "--weights", node.model), node.release("B")]
    kiln(node, "deploy", "prod")
    bare, pair = copy.copy(node), ("floor-a", "floor-b")
    bare.port = free_port()  # the proxy has the channel's
    place = [f"--publish=127.0.0.1:{bare.port}:8000", f"--volume={node.model}:/model:ro"]
    for name in pair:
        node.podman("create", f"--name={name}", *place, node.push(name), "/model")
    node.podman("start", pair[0])
    wait_for(bare.serving)
    rows = []
    for number in range(repeats):
        back = ["rollback", "prod", "--deploy", "--to", images[number % 2]]
        ours, whole = gap(node, partial(kiln, node, *back))
        floors = [gap(bare, partial(by_hand, node, *names))[0] for names in (pair, pair[::-1])]
        rows.append((ours - statistics.mean(floors), ours, statistics.mean(floors), whole))
    added, ours, floor, whole = map(statistics.median, zip(*rows, strict=True))
    detail = f"s ({ours:.2f} s against {floor:.2f} s; the whole command {whole:.1f} s)"
    return "added time without service", added, ADDED_SECONDS, detail


def urgency(node, repeats):
    """The longest time from typing a rollback to its first `podman stop`, beside a deploy that is stuck."""
    stops, stalled = node.folder / "stops", node.folder / "stalled"
    node.wrap_podman(
        f"""[ "$1" = stop ] && [ -n "$IS_ROLLBACK" ] && date +%s.%N >> {stops}
        [ "$1" = pull ] && [ -n "$STALLS" ] && touch {stalled} && exec sleep 3600
        exec $PODMAN "$@" """
    )
    good = node.release("good", flags="odd:none")
    stuck = {
        "a completion hangs": ("odd:hangs", {}, lambda: "a completion hangs" in node.log("kiln-prod.next")),
        "a pull stalls": ("odd:none", {"STALLS": "1"}, stalled.exists),
        "a drain goes on": ("odd:none", {}, lambda: "told to stop" in node.log("kiln-prod")),
    }
    worst = dict.fromkeys(stuck, 0.0)
    for number in range(repeats):
        for kind, (flags, variables, is_stuck) in stuck.items():
            node.release("bad", flags="odd:drains")
            kiln(node, "deploy", "prod")
            node.release(f"{kind.split()[1]}-{number}", flags=flags)
            for file in (stops, stalled):
                file.unlink(missing_ok=True)
            with node.launch("deploy", "prod", **variables) as other:
                wait_for(is_stuck, pause=0.2)
                began = time.time()
                kiln(node, "rollback", "prod", "--deploy", "--to", good, IS_ROLLBACK="1")
                node.kill(other)
            worst[kind] = max(worst[kind], float(stops.read_text().split()[0]) - began)
    detail = ", ".join(f"{seconds:.1f} s while {kind}" for kind, seconds in worst.items())
    return "time until a rollback begins", max(worst.values()), BEGIN_SECONDS, f"s ({detail})"


def hashing(node, repeats):
    folder = node.folder / "shards"
    folder.mkdir()
    for number in range(SHARDS):
        (folder / f"{number}.bin").write_bytes(os.urandom(2**20) * SHARD_MIB)

    def floor():
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            run = partial(subprocess.run, check=True, capture_output=True)
            list(pool.map(run, (["openssl", "dgst", "-sha256", path] for path in folder.iterdir())))

    def seconds(work):
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    runs = [(seconds(partial(kiln, node, "weights", folder)), seconds(floor)) for _ in range(repeats)]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    return (
        "weights over parallel openssl",
        ours / theirs,
        HASHING_RATIO,
        f"x ({ours:.2f} s against {theirs:.2f} s)",
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}, median of {repeats}")
    missed = False
    with opened() as node:
        os.environ.update(node.environment)
        for measure in (rollbacks, urgency, hashing):
            name, value, target, unit = measure(node, repeats)
            missed |= value >= target
            print(
                f"{name:<30} {'ok' if value < target else 'MISSED':<6} under {target:<4} {value:6.2f} {unit}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
