"""The image's entry point: `vllm serve` with the arm's profile, then the container's arguments."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kiln.errors import KilnError, UsageError
from kiln.formats import features
from kiln.formats.flags import Flags
from kiln.formats.server_log import PRECOMPILING_PATCH
from kiln.system.text import printable_lines
from kiln_vllm import facts, plugin, strict
from kiln_vllm.checkpoint.serving import Serving
from kiln_vllm.checkpoint.verdict import SKIP, require_servable
from kiln_vllm.entrypoint import (
    arguments,
    caches,
    compat,
    damage,
    head_start,
    host_cache,
    invocation,
    listening,
    quick_start,
    standby,
)
from kiln_vllm.environment import LIBRARY_FOLDERS, cache_key, image_environment
from kiln_vllm.plugin import reports

# Features read these, some only after the weights have loaded.
_NUMBERS = ("KILN_ENGINE_STALL_SECONDS", "KILN_MAX_BODY_MIB", *host_cache.NUMBERS)


def environment(image: facts.Facts, given: Mapping[str, str]) -> dict[str, str]:
    """A variable that the container was given wins, as its flags do."""
    environ = {**image_environment(image.image_id), **image.env, **given}
    for name in _NUMBERS:
        if (text := environ.get(name)) and not (text.isdecimal() and int(text)):
            raise UsageError(f"{name} must be a whole number above 0, not {text!r}")
    if strict.is_on(environ):
        if PRECOMPILING_PATCH not in image.patches:
            raise UsageError(
                f"{strict.SWITCH}=1 needs precompiled kernels; this image lacks {PRECOMPILING_PATCH}.patch"
            )
        environ = strict.IMPLIED | environ
    if "VLLM_PLUGINS" in environ:  # a site's list of its own plugins would leave kiln's fixes out
        environ["VLLM_PLUGINS"] = ",".join(dict.fromkeys([*environ["VLLM_PLUGINS"].split(","), plugin.NAME]))
    # A site's own LD_LIBRARY_PATH goes first, but must not hide the driver or CUDA.
    folders = [*filter(None, environ["LD_LIBRARY_PATH"].split(":")), *LIBRARY_FOLDERS]
    return compat.applied({**environ, "LD_LIBRARY_PATH": ":".join(folders)})


def request(image: facts.Facts, user: Sequence[str]) -> Flags:
    """What the server is asked for."""
    words = invocation.server_arguments(user)
    if not words:
        raise UsageError("name the model, as in `docker run -v /srv/glm:/model:ro IMAGE /model [FLAGS]`")
    asked = arguments.resolve(image.args, words)
    if asked.model and asked.model.startswith(("/", "./")) and not os.access(asked.model, os.R_OK):
        raise UsageError(
            f"user {os.getuid()} finds no readable model at {asked.model} in the container; "
            f"mount it, as in `-v /srv/glm:{asked.model}:ro`"
        )
    return asked


def notes(model: str | None, environ: Mapping[str, str]) -> list[str]:
    """The likely cause, said before vLLM's traceback. vLLM may still find a way, so none is fatal."""
    found = []
    folders = [*environ["LD_LIBRARY_PATH"].split(":"), "/usr/lib"]
    if not any(Path(folder, "libcuda.so.1").exists() for folder in folders):
        found.append("no NVIDIA driver is in the usual folders; `kiln-doctor` says how to add it")
    elif compat.is_in_use(environ):
        found.append(f"using the forward-compatibility libraries in {folders[0]}")
    elif compat.is_asked_for(environ):
        found.append(f"the host's driver is used as it is; it has no need of {compat.SWITCH}")
    if environ["HF_HUB_OFFLINE"] == "1" and model and not Path(model).exists():
        found.append(
            f"{model} is neither a folder nor a program, and downloads are off: "
            f"unless it is under {environ['HF_HOME']}, set HF_HUB_OFFLINE=0"
        )
    return found


def unread_switches(image: facts.Facts, environ: Mapping[str, str]) -> list[str]:
    known = {strict.SWITCH, SKIP, *_NUMBERS, *(feature["switch"] for feature in image.features)}
    known.update(host_cache.switches(image))
    on = {
        name for name, value in environ.items() if value == "1" and name.startswith(("KILN_", "VLLM_GLM52_"))
    }
    return [f"{name}=1 does nothing: no feature of this image has that switch" for name in sorted(on - known)]


def _say(message: object) -> None:
    print(f"kiln: {printable_lines(message)}", file=sys.stderr, flush=True)


def _server(image: facts.Facts, asked: Flags, given: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """vLLM's command and its environment, once the start has been checked and its turn has come."""
    environ = quick_start.defaults(image, asked) | listening.between_ranks(asked) | dict(given)
    if spilled := caches.spilled(image.image_id, environ):
        _say(f"{environ[min(spilled)]} is on a full volume, so this start compiles into /tmp")
    environ |= spilled
    compat.require_driver(environ)
    caches.prepare(image.image_id, environ)
    for folder in damage.remove(environ):
        _say(f"removed {folder}, a cached kernel that was not whole")
    if asked.model:
        require_servable(asked.model, Serving(asked, image.marlin_types), environ)
    arranged, tiers = host_cache.arrange(image, asked, environ)
    _say(f"arm {image.arm}, cache key {cache_key(image.image_id)}, target {image.target.name}")
    for line in [*tiers, *notes(asked.model, environ), *unread_switches(image, environ)]:
        _say(line)
    if any(tier.active for tier in tiers):
        head_start.begin(arranged, environ)
    if not standby.waits_inside_vllm(image, asked, environ):
        standby.wait(asked.model, asked.get("revision"), environ)
    environ |= caches.second_root(environ)
    environ |= reports.start([*features.expected(image.features, environ, asked.gpus), *tiers])
    return ["vllm", "serve", *arguments.words(listening.on_both_families(arranged))], environ


def main(user: Sequence[str] | None = None) -> int:
    user = sys.argv[1:] if user is None else user
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        image = facts.read()
        environ = environment(image, os.environ)
        if argv := invocation.other_command(user, environ["PATH"]):
            with suppress(KilnError):  # a shell is how one finds out why the caches fail
                caches.prepare(image.image_id, environ)
            if argv[0] == "vllm" and not compat.driver_version(environ):
                # With no platform at all, vLLM cannot even print its help or `collect-env`.
                environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
        else:
            argv, environ = _server(image, request(image, user), environ)
        # Python ignores these, and a program would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            # The program takes this process's place, so the signals that tini passes on reach it.
            os.execvpe(argv[0], argv, environ)
        except OSError as error:
            raise KilnError(f"cannot start {argv[0]}: {error.strerror}; keep /usr/bin on PATH") from error
    except KilnError as error:
        _say(error)
        return error.status


if __name__ == "__main__":
    sys.exit(main())
