"""Wait while the old release has the GPUs, and meanwhile bring the weights into the page cache."""

import os
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from kiln.formats import hold
from kiln.formats.flags import Flags
from kiln_vllm.checkpoint import folder
from kiln_vllm.entrypoint import host_memory
from kiln_vllm.facts import Facts

_PIECE = 64 << 20
_POLL_SECONDS = 0.02


def is_held(environ: Mapping[str, str]) -> bool:
    # Unlike Path's, this test is false where it is not permitted.
    return os.path.exists(environ.get(hold.VARIABLE, ""))  # noqa: PTH110


def waits_inside_vllm(image: Facts, asked: Flags, environ: Mapping[str, str]) -> bool:
    """The feature `standby` waits after the imports, but only where one API server starts the engine."""
    front_ends = asked.number("api-server-count", asked.number("data-parallel-size", 1))
    other = asked.get("headless") or asked.get("grpc") or environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0"
    return image.has("standby") and front_ends == 1 and not other


def wait(model: str | None, revision: str | None, environ: Mapping[str, str]) -> None:
    if not is_held(environ):
        return
    place = folder.locate(model, revision, environ) if model else None
    # The reader has a thread of its own, because a thread cannot take back the priority that it gave up.
    with ThreadPoolExecutor(1) as reader:
        files = sorted(place.glob("*.safetensors")) if place else []
        cached = reader.submit(_read_ahead, files, host_memory.room_bytes(), environ).result()
    with suppress(OSError):  # on a full volume the deploy only waits longer
        Path(environ[hold.VARIABLE] + hold.READY).touch()
    _say(f"ready, with {cached / 1e9:.1f} GB of weights in host memory; waiting for the GPUs")
    while is_held(environ):
        time.sleep(_POLL_SECONDS)
    _say("taking the GPUs")


def _read_ahead(files: list[Path], room: int, environ: Mapping[str, str]) -> int:
    """Returns the bytes read. Past `room`, reading would only push out the files that load first."""
    os.nice(19)  # which lowers this thread's priority for the disk too
    done = 0
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        for path in files:
            with path.open("rb") as file:
                while is_held(environ) and (
                    count := os.sendfile(nowhere.fileno(), file.fileno(), None, min(_PIECE, room - done))
                ):
                    done += count
    return done


def _say(message: str) -> None:
    print(f"kiln: {message}", file=sys.stderr, flush=True)
