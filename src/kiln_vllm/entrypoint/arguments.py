"""Join the profile, a --config file and the container's arguments into one `vllm serve` command line.

Each wins over the one before. Putting them in that order is not enough: vLLM ranks the file below every
flag, and lets one dotted key such as -cc.mode=3 discard the rest of that flag's JSON.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kiln.errors import KilnError, UsageError
from kiln.formats import flags, secrets
from kiln.formats.flags import Flags
from kiln_vllm.entrypoint import config_file


def resolve(profile: Sequence[str], user: Sequence[str]) -> Flags:
    """What the server is asked for, with the file's settings among the rest."""
    base, given = flags.parse(profile), flags.parse(user).checked()
    if given.config is not None:
        filed, unset = config_file.read(Path(given.config))
        base = filed.over(base.without(*unset))
    asked = given.over(base)
    dotted = {each.name for each in asked.settings if each.keys}
    for each in asked.settings:
        if each.name in dotted and not each.keys and not isinstance(each.value, dict | None):
            raise UsageError(f"--{each.name} has dotted keys too, so it must be a JSON object")
    return asked


def words(asked: Flags) -> list[str]:
    """What follows `vllm serve`. A secret that came in a file stays out of the process list."""
    named = [asked.model] if asked.model else []
    private = [name for name in asked.values if asked.config and _holds_a_secret(asked, name)]
    if not private:
        return [*named, *asked.words()]
    try:
        with tempfile.NamedTemporaryFile("w", prefix="kiln-", suffix=".yaml", delete=False) as file:
            json.dump({name: asked.get(name) for name in private}, file)
    except OSError as error:
        raise KilnError(
            f"cannot write to /tmp ({error.strerror}); mount one, as in `--tmpfs /tmp`"
        ) from error
    return [*named, "--config", file.name, *asked.without(*private).words()]


def _holds_a_secret(asked: Flags, name: str) -> bool:
    value = asked.get(name)
    return bool(secrets.mask_json(value, f"--{name}") != value)
