"""Run uv's resolver against the indexes that pip is set to use."""

import json
import os
import re
import ssl
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement

from kiln.build.pins.pypi import Indexes, redacted
from kiln.build.pins.wanted import read_toml
from kiln.errors import KilnError
from kiln.system import files, programs
from kiln.system.progress import say


class Unsatisfiable(KilnError):
    """The indexes answered, and no versions on them meet the request."""


@dataclass(frozen=True)
class Uv:
    """Resolves one request, as often as it is asked to."""

    program: Path
    cache: Path
    indexes: Indexes
    request: Mapping[str, Any]
    ignore_as_of: bool

    def _gives_times(self, url: str) -> bool | None:
        """None if the index lists none of the request's packages."""
        for name in ("packaging", *(Requirement(spec).name for spec in self.request["pypi"])):
            if links := self.indexes.listing(url, name):
                return any(link.uploaded for link in links)
        return None

    @cached_property
    def _dated(self) -> list[str]:
        """The indexes that can be held to as-of. A private one seldom can, and need not be."""
        if self.ignore_as_of:
            return []
        urls = self.indexes.settings.urls
        times = {url: self._gives_times(url) for url in urls}
        undated = f"the package index {redacted(urls[0])} gives no upload times"
        if times[urls[0]] is False and not any(times.values()):
            as_of = self.request["as-of"]
            raise KilnError(
                f"{undated}, so kiln cannot tell what had been published by as-of ({as_of}).\n"
                "Lock through an index that serves the JSON API with upload-time (PEP 700), or add "
                "--ignore-as-of: a pin that moves then takes the newest version that this one has. "
                "Building needs no upload times."
            )
        if times[urls[0]] is False:
            say(f"{undated}, so as-of does not hold for it")
        return [url for url in urls if times[url]]

    def _environment(self, urls: Sequence[str]) -> dict[str, str]:
        """pip's connection in uv's words. Nothing else of the user's may steer the answer."""
        settings = self.indexes.settings
        env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
        for number, parts in enumerate(map(urlsplit, urls)):  # kept off the disk and the command line
            for part, value in {"USERNAME": parts.username, "PASSWORD": parts.password}.items():
                if value is not None:
                    env[f"UV_INDEX_I{number}_{part}"] = unquote(value)
        if settings.proxy:
            env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), settings.proxy)
        if settings.cert:  # pip trusts it as well as the system's roots, which uv would drop for it
            system = env.get("SSL_CERT_DIR") or ssl.get_default_verify_paths().capath
            folders = [system] if system else []
            if Path(settings.cert).is_dir():
                folders.append(settings.cert)
            else:
                env["SSL_CERT_FILE"] = settings.cert
            env["SSL_CERT_DIR"] = os.pathsep.join(folders)
        if settings.client_cert:
            env["SSL_CLIENT_CERT"] = settings.client_cert
        return env

    def _configuration(self, urls: Sequence[str]) -> str:
        settings = self.indexes.settings
        lines = [
            'index-strategy = "unsafe-best-match"',  # pip's rule; wheels.py guards against its danger
            f"allow-insecure-host = {json.dumps(settings.trusted_hosts)}",
            f'keyring-provider = "{"subprocess" if settings.keyring else "disabled"}"',
        ]
        for number, url in enumerate(urls):
            lines += ["[[index]]", f'name = "i{number}"', f"url = {json.dumps(redacted(url))}"]
            lines += ["default = true"] if url == urls[-1] else []
            lines += [] if url in self._dated else ["exclude-newer = false"]
        return "\n".join(lines) + "\n"

    def resolve(
        self,
        *options: str,
        extra: Iterable[str] = (),
        constraints: Iterable[str] = (),
        held: Iterable[tuple[str, str]] = (),
    ) -> list[dict[str, Any]]:
        """The packages of a pylock.toml. uv prefers the versions in `held`."""
        main, *others = self.indexes.settings.urls
        # The first index that has a version supplies its files. Only the main one is sure to have them all.
        urls = [main, *others] if "--universal" in options else [*others, main]
        request = self.request
        inputs = {
            "uv.toml": [self._configuration(urls)],
            "requirements.txt": [*request["pypi"], *extra],
            "constraints.txt": constraints,
            "overrides.txt": request.get("override", []),
        }
        if kept := [f'[[packages]]\nname = "{name}"\nversion = "{version}"' for name, version in held]:
            inputs["pylock.toml"] = ['lock-version = "1.0"', 'created-by = "kiln"', *kept]
        command: list[str | Path] = [self.program, "pip", "compile", "requirements.txt", "--quiet"]
        command += ["--constraints=constraints.txt", "--overrides=overrides.txt", "--output-file=pylock.toml"]
        command += ["--config-file=uv.toml", f"--cache-dir={self.cache}", "--system-certs", "--no-header"]
        command += [
            f"--python={sys.executable}",
            "--only-binary=:all:",
            f"--exclude-newer={request['as-of']}",
        ]
        with files.scratch() as folder:
            for name, lines in inputs.items():
                (folder / name).write_text("".join(f"{line}\n" for line in lines))
            done = programs.run([*command, *options], cwd=folder, env=self._environment(urls), timeout=None)
            if not done.ok:
                kind = Unsatisfiable if "No solution found" in done.errors else KilnError
                raise kind(_explained(request, redacted(done.errors.strip())))
            packages: list[dict[str, Any]] = read_toml(folder / "pylock.toml").get("packages", [])
        return packages


def _explained(request: Mapping[str, Any], complaint: str) -> str:
    lines = [f"cannot resolve {', '.join(request['pypi'])}:", complaint]
    if "exclude-newer" in complaint or "exclude newer" in complaint:
        lines.append(f"as-of is {request['as-of']}; `kiln lock PACKAGE` lets a package be newer than that")
    if re.search(r"depends?\s+on", complaint) and not re.search("was not found|no wheels", complaint):
        lines.append('to overrule a package\'s bound on another, add override = ["NAME>=X"] in wanted.toml')
    return "\n".join(lines)
