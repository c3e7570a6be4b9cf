"""What a release runs with, besides its image. The ledger stores it, and a rollback restores it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kiln.errors import KilnError, UsageError
from kiln.formats import flags, secrets
from kiln.formats.schema import Json

# No argument list, and no YAML file, can hold a NUL or bytes that are not text.
NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")


@dataclass(frozen=True)
class Launch:
    model: str | None = None
    revision: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def from_options(
        model: str | None, revision: str | None, serve_args: str, env: Sequence[str], *, stored: bool = True
    ) -> "Launch":
        """From --model, --model-revision, --serve-args and each --env. It refuses secrets.

        A command with no ledger says that the launch is not `stored`, and its errors name its own options.
        """
        if NOT_TEXT.search("".join([model or "", revision or "", serve_args, *env])):
            raise UsageError("the model, its revision, the server's arguments and --env must be UTF-8 text")
        try:
            words = tuple(shlex.split(serve_args))
        except ValueError as error:
            raise UsageError(f"--serve-args cannot be split as a shell would: {error}") from error
        variables = {}
        for setting in env:
            name, equals, value = setting.partition("=")
            if not (equals and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
                by_name = f"; `{'kiln site ' * stored}--secret-env NAME` passes a variable by its name"
                mend = "" if equals else by_name
                raise UsageError(f"--env takes NAME=VALUE, not {secrets.mask(setting)!r}{mend}")
            variables[name] = value
        launch = Launch(model or None, revision or None, words, variables)
        launch.refuse_secrets(secrets.NOT_IN_LEDGER if stored else secrets.NOT_IN_COMMAND)
        return launch

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Launch":
        """From a ledger's line or a run's evidence. Other keys are the caller's."""
        model, revision = stored.get("model"), stored.get("revision")
        args, env = stored.get("args", []), stored.get("env", {})
        if not (isinstance(args, list | tuple) and isinstance(env, dict)) or not all(
            isinstance(word, str) and not NOT_TEXT.search(word)
            for word in (*args, *env, *env.values(), model or "", revision or "")
        ):
            raise KilnError("model, revision, args and env may hold only text")
        return Launch(model, revision, tuple(args), dict(env))

    def to_json(self) -> Json:
        return {
            "model": self.model,
            "revision": self.revision,
            "args": list(self.args),
            "env": dict(self.env),
        }

    def as_options(self) -> list[str]:
        """The options that `from_options` would read back as this."""
        named = {"model": self.model, "model-revision": self.revision, "serve-args": shlex.join(self.args)}
        options = [f"--{name}={value}" for name, value in named.items() if value]
        return options + [f"--env={name}={value}" for name, value in self.env.items()]

    def serve_flags(self, profile: Sequence[str] = ()) -> flags.Flags:
        """What the server is asked for, in an image whose record has these `serve.args`."""
        return flags.effective(profile, self.args)

    def refuse_secrets(self, why: str = secrets.NOT_IN_LEDGER) -> None:
        for name in secrets.found_in(self.args, self.env):
            raise UsageError(f"{name} is a secret, and {why}")
