"""Reading the plan's [[arms]]."""

import re
import shlex
from typing import Any, TypedDict

from kiln.errors import KilnError
from kiln.formats import flags, schema
from kiln.formats.launch import Launch
from kiln.gate.plan.model import Arm

_MOST = 64
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,62}")


class _Named(TypedDict):
    name: str


class _Table(_Named, total=False):
    image: str
    env: dict[str, str | int] | list[str]
    serve_args: str | list[str]
    model: str
    model_revision: str
    weights: str


def parse(tables: Any) -> list[Arm]:
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise KilnError("each arm must be a table of its own, headed [[arms]]")
    if len(tables) > _MOST:
        raise KilnError(f"it has {len(tables)} arms, and the most is {_MOST}")
    arms: list[Arm] = []
    for number, table in enumerate(tables, 1):
        try:
            arms.append(_arm(table))
        except KilnError as error:
            raise KilnError(f"arm {number}: {error}") from None
        # Each names a folder, and some file systems ignore case.
        if arms[-1].name.lower() in [arm.name.lower() for arm in arms[:-1]]:
            raise KilnError(f"two arms are named {arms[-1].name}")
    return arms


def _arm(given: dict[str, Any]) -> Arm:
    spelt = {key.replace("-", "_"): value for key, value in given.items()}
    if len(spelt) < len(given):
        raise KilnError("it has one key twice, spelt with - and with _")
    table = schema.typed(spelt, _Table, "its table", closed=True)
    if not _NAME.fullmatch(table["name"]):
        raise KilnError(f"a name is up to 63 ASCII letters, digits and . _ + -, not {table['name']!r}")
    env, args = table.get("env", []), table.get("serve_args", "")
    if isinstance(env, dict) and any("=" in name for name in env):
        raise KilnError('a name in env holds "="; write env = { NAME = "value" }')
    if "\0" in table.get("weights", ""):
        raise KilnError("weights holds a NUL character")
    launch = Launch.from_options(
        table.get("model"),
        table.get("model_revision"),
        args if isinstance(args, str) else shlex.join(args),
        env if isinstance(env, list) else [f"{name}={value}" for name, value in env.items()],
    )
    launch.serve_flags().checked()
    return Arm(table["name"], table.get("image", ""), launch, table.get("weights", ""))


def over(own: Launch, shared: Launch) -> Launch:
    """An arm's settings laid over those that all arms share. A flag that both give is kept once."""
    ours, theirs = flags.parse(own.args), flags.parse(shared.args)
    replaced = {(setting.name, setting.keys) for setting in ours.settings}
    # A whole flag also replaces the dotted ones, which would otherwise change its keys back.
    kept = [
        word
        for each in theirs.settings
        if not {(each.name, each.keys), (each.name, ())} & replaced
        for word in each.words
    ]
    model = [theirs.model] if theirs.model and not ours.model else []
    config = [f"--config={theirs.config}"] if theirs.config and not ours.config else []
    # A model that the arm names by position must not come after a flag that takes a list.
    words = (*own.args, *config, *kept) if ours.model else (*model, *config, *kept, *own.args)
    revision = own.revision or (shared.revision if own.model in (None, shared.model) else None)
    return Launch(
        own.model or shared.model, revision, words if own.args else shared.args, shared.env | own.env
    )
