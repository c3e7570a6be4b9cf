"""A server that is told to wait for its turn on the GPUs."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kiln.formats import flags
from kiln_vllm.entrypoint import host_memory, standby
from kiln_vllm.facts import Facts


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "glm").mkdir()
    for name in ("model-1.safetensors", "model-2.safetensors", "optimizer.bin"):
        with (folder / name).open("wb") as file:
            file.truncate(100_000_000)
    return str(folder)


@pytest.mark.parametrize(("room", "told"), [(10**12, "0.2 GB"), (110_000_000, "0.1 GB"), (0, "0.0 GB")])
def test_it_reads_the_weights_that_fit_and_waits_until_the_file_goes(
    model, tmp_path, monkeypatch, capsys, room, told
):
    monkeypatch.setattr(host_memory, "room_bytes", lambda: room)
    (hold := tmp_path / "hold").touch()

    def start():
        before = os.nice(0)
        standby.wait(model, None, {"KILN_HOLD": str(hold)})
        return os.nice(0) - before, hold.exists()

    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(start)
        while not (tmp_path / "hold.ready").exists() and not server.done():
            time.sleep(0.01)
        time.sleep(0.1)
        hold.unlink()
        assert server.result() == (0, False)
    assert f"ready, with {told} of weights in host memory" in capsys.readouterr().err


@pytest.mark.parametrize("environ", [{}, {"KILN_HOLD": ""}, {"KILN_HOLD": "/cache/hold/gone"}])
def test_with_no_file_it_neither_reads_nor_waits(model, environ, capsys):
    standby.wait(model, None, environ)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("features", "words", "environ", "inside"),
    [
        (["standby"], ["-tp=4"], {}, True),
        ([], [], {}, False),
        (["standby"], ["--api-server-count=2"], {}, False),
        (["standby"], ["-dp=2"], {}, False),
        (["standby"], ["--headless"], {}, False),
        (["standby"], ["--grpc"], {}, False),
        (["standby"], [], {"VLLM_USE_RUST_FRONTEND": "1"}, False),
    ],
)
def test_the_entry_point_waits_wherever_the_feature_would_come_too_late(features, words, environ, inside):
    image = Facts("ab" * 32, "default", [], {}, features=[{"name": name} for name in features])
    assert standby.waits_inside_vllm(image, flags.parse(["org/glm", *words]), environ) == inside
