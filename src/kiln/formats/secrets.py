"""What counts as a secret. The ledger refuses exactly what evidence would mask."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kiln.formats.flag_names import name_of
from kiln.formats.flags import is_flag

API_KEY = "VLLM_API_KEY"
MASK = "[key]"
# Why a secret is refused, and where it goes instead.
NOT_IN_LEDGER = (
    f"the ledger is kept in git. The API key goes in {API_KEY} where you deploy, and "
    "`kiln site CHANNEL --secret-env NAME` passes any other variable the same way"
)
NOT_IN_COMMAND = (
    f"every user of this machine can read a command line. Export the API key as {API_KEY}; "
    "export any other variable, and give --secret-env NAME"
)
SHORTEST = 8  # in running text a shorter value, such as EMPTY, would match ordinary words
_remembered: set[str] = set()

_ALWAYS = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|(API|ACCESS|SECRET|PRIVATE)_?KEYS?|(HF|HUB|API|ACCESS|AUTH)_?TOKEN"
    r"|AUTHORIZATION|OTLP_\w*HEADERS|^(CREDS|PROXY_USER))$"
)
# In a variable or a flag, any key or token is a secret unless the word before says that it is not.
_USUALLY = re.compile(r"(KEY|TOKEN)$")
_HARMLESS = re.compile(
    r"(^|_)((CACHE|PUBLIC|HASH|SORT|PARTITION|ROUTING|PREFIX|INDEX)_KEY"
    r"|(BOS|EOS|PAD|UNK|MASK|START|END|STOP|FIRST|LAST|NEXT|PER)_TOKEN)$"
)
_LABELLED = re.compile(
    r"(?<![\w.-])(?P<label>Bearer|[\w.-]{0,80}?(?i:keys?|token|secret|password|passwd|passphrase))"
    r"""(?P<joint>=|\\?["']: *\[?| +)(?P<quote>\\?["']|)(?![$\[-])[^\s'"\\;,&|)]"""
    f"{{{SHORTEST},}}"
)
# Each of these ends with a secret. Its first group is the text before the secret, which stays.
_TELLTALES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"((?:://|proxy=)[^\s/:@]*:)(?![$\[])[^\s/@]+(?=@)",  # a URL's password
        r"(authorization\\?[\"']?[:=] *\\?[\"']?(?:bearer|basic|token)(?: +|%20))(?![$\[{])[^\s'\"\\;,&|)]+",
        r"((?:x-[\w-]*|api-)(?:key|token): *)(?![$\[{])[^\s'\"\\;,&|)]+",  # another HTTP header
        r"((?:--proxy-user|--creds|curl\b[^|;&\n]{0,200} (?:-u|--user))"
        r"[= ]+[\"']?[^\s:]+:)(?![$\[])[^\s'\"]+",
        # Tokens that their issuers mark with a prefix, and JSON Web Tokens.
        r"((?<![\w-]))(?-i:(?:hf_|gh[pousr]_)[A-Za-z0-9]{20,}"
        r"|(?:sk-|github_pat_|glpat-|nvapi-|xox[abp]-)[\w-]{16,}"
        r"|AKIA[A-Z0-9]{16}|eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]*)",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(?!\[)[^-]+",
    )
]
_IN_PROSE = re.compile(
    r"((?:key|token|secret|password)(?: is| was| to|:)? +)(?!sha256:)(?=\S*\d)(?=\S*[a-z])[^\s,;)]{10,}",
    re.IGNORECASE,
)


def api_key() -> str:
    """The key that the servers ask for, from vLLM's own variable."""
    return os.environ.get(API_KEY, "")


def is_secret(name: str) -> bool:
    """Whether a variable, a flag (with its dashes) or a JSON key of this name holds a secret."""
    plain_flag = is_flag(name) and "." not in name
    words = re.sub(r"[-.]", "_", name_of(name)[0] if plain_flag else name).upper()
    usually = (plain_flag or name.isupper()) and _USUALLY.search(words) and not _HARMLESS.search(words)
    return bool(_ALWAYS.search(words) or usually)


def remember(value: str) -> None:
    """Mask this value from now on, wherever it stands."""
    if len(value) >= SHORTEST:
        _remembered.add(value)


def mask(text: str) -> str:
    """`text` without the secrets of this process's environment, nor any that a label gives away."""
    for value in sorted(_remembered, key=len, reverse=True):
        text = text.replace(value, MASK)
    for name, value in os.environ.items():
        if len(value) >= SHORTEST and is_secret(name):
            text = text.replace(value, MASK)
    for telltale in _TELLTALES:
        text = telltale.sub(rf"\1{MASK}", text)
    return _LABELLED.sub(_unlabelled, text)


def mask_prose(text: str) -> str:
    """As `mask`, for a person's sentence, such as "the new key is ...". A log has harmless ones like it."""
    return _IN_PROSE.sub(rf"\1{MASK}", mask(text))


def mask_json(value: Any, label: str = "") -> Any:
    """As `mask`, where the label of a secret may be its dictionary key, or the flag before it in a list."""
    if isinstance(value, dict):
        return {key: mask_json(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        masked = []
        for item in value:
            if isinstance(item, str) and is_flag(item):
                flag, equals, given = item.partition("=")
                masked.append(f"{flag}={mask_json(given, flag)}" if equals else item)
                label = "" if equals else flag
            else:
                masked.append(mask_json(item, label))
        return masked
    if isinstance(value, str):
        return MASK if value and label and is_secret(label) else mask(value)
    return value


def found_in(args: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """The variables and flags that are given a secret."""
    found = [name for name, value in env.items() if mask_json(value, name) != value]
    flag = "an argument"
    for word, masked in zip(args, mask_json(args), strict=True):
        flag = word.partition("=")[0] if is_flag(word) else flag
        if word != masked:
            found.append(flag)
    return list(dict.fromkeys(found))


def _unlabelled(match: re.Match[str]) -> str:
    label, joint = match["label"], match["joint"]
    if joint.isspace():
        hidden = label == "Bearer" or (label.startswith("--") and is_secret(label))
    else:
        hidden = is_secret(label) and (joint == "=" or bool(match["quote"]))
    return f"{label}{joint}{match['quote']}{MASK}" if hidden else match[0]
