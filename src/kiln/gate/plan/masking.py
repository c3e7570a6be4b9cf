"""The secrets that a plan's commands use, so that no output of theirs can carry one into the evidence."""

import os
import re

from kiln.errors import KilnError
from kiln.formats import secrets
from kiln.gate.plan.model import Plan
from kiln.system.progress import say

_COMMANDS = ("start", "stop", "identify", "logs", "restore", "traces", "job", "hardware")


def remember_secrets(plan: Plan) -> None:
    for name in plan.secrets:
        if len(os.environ.get(name, "")) < secrets.SHORTEST:
            raise KilnError(
                f"the plan's secrets name the variable {secrets.mask(name)}, which must be set, and hold "
                f"at least {secrets.SHORTEST} characters: a shorter value cannot be told from ordinary text"
            )
        secrets.remember(os.environ[name])
    commands = {f"server.{key}": getattr(plan.server, key) for key in _COMMANDS}
    commands |= {"server.bench": " ".join(plan.server.bench), "command.run": plan.command.run}
    for key, command in commands.items():
        around = secrets.mask(command).split(secrets.MASK)
        if len(around) > 1 and (
            found := re.fullmatch("(.+?)".join(map(re.escape, around)), command, re.DOTALL)
        ):
            for value in found.groups():
                secrets.remember(value)
            say(
                f"warning: {key} holds a secret, which the evidence will mask. "
                'To keep it out of the plan too, write $NAME in its place, and add secrets = ["NAME"]'
            )
