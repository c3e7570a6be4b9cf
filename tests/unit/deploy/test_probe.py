"""The wait for requests in flight, on metrics that vLLM itself wrote."""

from pathlib import Path

import pytest

from kiln.deploy import probe

METRICS = (Path(__file__).parents[2] / "samples/evidence-1/replay/candidate/replay.after.prom").read_text()


def server(monkeypatch, in_flight):
    lines = [
        line.rpartition(" ")[0] + f" {in_flight}.0" if line.startswith("vllm:num_requests_") else line
        for line in METRICS.splitlines()
    ]
    monkeypatch.setattr(probe.Server, "call", lambda *_: (200, "\n".join(lines)))
    return probe.Server(8000, False, None, None)


@pytest.mark.parametrize(("in_flight", "fault"), [(0, None), (3, "6 still in flight")])
def test_running_and_waiting_requests_count_once_each(monkeypatch, in_flight, fault):
    assert server(monkeypatch, in_flight).idle(0) == fault
