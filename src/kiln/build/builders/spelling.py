"""Stop the build if vLLM would refuse or ignore part of a profile. Its source is read, never imported."""

import difflib
import re
import tarfile
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import zstandard

from kiln.build.builders.places import SITE_PACKAGES
from kiln.errors import KilnError
from kiln.formats import flags, schema
from kiln.formats.flag_names import NAMES, ONE_WAY, SWITCHES
from kiln.formats.record import Serve

_DEFINES_FLAGS = re.compile(r"vllm/(engine/arg_utils|entrypoints/(.*/)?(cli_args|cli/serve))\.py")
_FIELD = re.compile(r"^    ([a-z_]\w*): ", re.MULTILINE)


class Source:
    """vLLM's Python as the arm's patches leave it."""

    def __init__(self, wheel: zipfile.ZipFile, patched: Mapping[str, str]) -> None:
        self._wheel, self._patched = wheel, patched

    def text(self, path: str) -> str:
        if path in self._patched:
            return self._patched[path]
        return self._wheel.read(path).decode() if path in self._wheel.NameToInfo else ""

    def flags(self) -> set[str]:
        """Those of a fork too: argparse's, and the fields from which vLLM makes its front end's."""
        found: set[str] = set()
        for path in {*filter(_DEFINES_FLAGS.fullmatch, self._wheel.namelist()), *self._patched}:
            text = self.text(path)
            found.update(re.findall(r"""["']--([a-z][\w-]*)["']""", text))
            found.update(_FIELD.findall(text) if path.endswith("/cli_args.py") else ())
        return {name.replace("_", "-") for name in found}

    def keys(self, flag: str) -> set[str]:
        """What the JSON of a flag such as compilation-config may hold; nothing if that is not known."""
        stem = flag.removesuffix("-config")
        text = self.text(f"vllm/config/{stem.replace('-', '_')}.py") if stem != flag else ""
        is_plain_class = re.search(rf"^class {stem.replace('-', '')}Config:", text, re.MULTILINE | re.I)
        return set(_FIELD.findall(text)) if is_plain_class else set()

    def variables(self) -> set[str]:
        texts = [self.text("vllm/envs.py"), *self._patched.values()]
        return {name for text in texts for name in re.findall(r"VLLM_\w+", text)}

    def mentions(self, word: str) -> bool:
        return any(word in self.text(path) for path in self._wheel.namelist() if path.endswith(".py"))


def _files(layer: Path) -> dict[str, str]:
    with zstandard.open(layer / "blob") as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        return {
            member.name.removeprefix(f"{SITE_PACKAGES}/"): file.read().decode(errors="replace")
            for member in archive
            if member.isreg() and member.name.endswith(".py") and (file := archive.extractfile(member))
        }


def faults(profile: Serve, own_flags: Collection[str], source: Source) -> Iterator[str]:
    parsed = flags.parse(profile["args"])
    for setting in parsed.settings:
        name = setting.name
        if name not in NAMES and name not in own_flags and name not in (defined := source.flags()):
            mend = schema.suggestion(name, NAMES | defined) or "if a plugin adds it, list it in pluginFlags"
            yield f"serve.args has {name}, which is no flag of `vllm serve`; {mend}"
        elif setting.value is False and name in NAMES - (SWITCHES - ONE_WAY):
            yield f"serve.args.{name} cannot be false, since vLLM has no --no-{name}; null leaves it out"
        elif isinstance(setting.value, dict) and not setting.keys and (known := source.keys(name)):
            for key in sorted(setting.value.keys() - known):
                mend = schema.suggestion(key, known) or f"vLLM lists its keys in `vllm serve --help={name}`"
                yield f"serve.args.{name} has no key {key}; {mend}"
    yield from (f"serve.args: {problem}" for problem in parsed.problems)
    # A plugin may read any variable, so only a near miss is a fault.
    variables = source.variables()
    for name in sorted(profile["env"].keys() - variables):
        close = difflib.get_close_matches(name.upper(), variables, 1, 0.9)
        if close and not source.mentions(name):
            yield f"serve.env has {name}, which vLLM does not read; did you mean {close[0]}?"


def check(arm: str, profile: Serve, own_flags: Collection[str], wheel: Path, patched: list[Path]) -> None:
    with zipfile.ZipFile(wheel) as archive:
        source = Source(archive, {path: text for layer in patched for path, text in _files(layer).items()})
        if found := list(faults(profile, own_flags, source)):
            raise KilnError("\n".join(f"the arm {arm}: {fault}" for fault in found))
