"""Stop the build if vLLM would refuse or ignore part of a profile. Its source is read, never imported."""

import difflib
import re
from collections.abc import Collection, Iterator

from kiln.build.builders.vllm_source import Source
from kiln.formats import flags, schema
from kiln.formats.flag_names import NAMES, ONE_WAY, SWITCHES
from kiln.formats.record import Serve

_DEFINES_FLAGS = re.compile(r"vllm/(engine/arg_utils|entrypoints/(.*/)?(cli_args|cli/serve))\.py")
_FIELD = re.compile(r"^    ([a-z_]\w*): ", re.MULTILINE)


def _flags(source: Source) -> set[str]:
    """Those of a fork too: argparse's, and the fields from which vLLM makes its front end's."""
    found: set[str] = set()
    for path in {*filter(_DEFINES_FLAGS.fullmatch, source.paths), *source.patched}:
        text = source.text(path)
        found.update(re.findall(r"""["']--([a-z][\w-]*)["']""", text))
        found.update(_FIELD.findall(text) if path.endswith("/cli_args.py") else ())
    return {name.replace("_", "-") for name in found}


def _keys(source: Source, flag: str) -> set[str]:
    """What the JSON of a flag such as compilation-config may hold; nothing if that is not known."""
    stem = flag.removesuffix("-config")
    text = source.text(f"vllm/config/{stem.replace('-', '_')}.py") if stem != flag else ""
    is_plain_class = re.search(rf"^class {stem.replace('-', '')}Config:", text, re.MULTILINE | re.I)
    return set(_FIELD.findall(text)) if is_plain_class else set()


def _variables(source: Source) -> set[str]:
    texts = [source.text("vllm/envs.py"), *source.patched.values()]
    return {name for text in texts for name in re.findall(r"VLLM_\w+", text)}


def faults(
    profile: Serve, own_flags: Collection[str], source: Source, switches: Collection[str] = ()
) -> Iterator[str]:
    parsed = flags.parse(profile["args"])
    for setting in parsed.settings:
        name = setting.name
        if name not in NAMES and name not in own_flags and name not in (defined := _flags(source)):
            mend = schema.suggestion(name, NAMES | defined) or "if a plugin adds it, list it in pluginFlags"
            yield f"serve.args has {name}, which is no flag of `vllm serve`; {mend}"
        elif setting.value is False and name in NAMES - (SWITCHES - ONE_WAY):
            yield f"serve.args.{name} cannot be false, since vLLM has no --no-{name}; null leaves it out"
        elif isinstance(setting.value, dict) and not setting.keys and (known := _keys(source, name)):
            for key in sorted(setting.value.keys() - known):
                mend = schema.suggestion(key, known) or f"vLLM lists its keys in `vllm serve --help={name}`"
                yield f"serve.args.{name} has no key {key}; {mend}"
    yield from (f"serve.args: {problem}" for problem in parsed.problems)
    # A plugin may read any variable, so only a near miss is a fault.
    variables = _variables(source) | set(switches)
    for name in sorted(profile["env"].keys() - variables):
        close = difflib.get_close_matches(name.upper(), variables, 1, 0.9)
        if close and not any(name in source.text(path) for path in source.paths):
            yield f"serve.env has {name}, which vLLM does not read; did you mean {close[0]}?"
