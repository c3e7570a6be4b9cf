"""What may come next on a command line. The shell asks the kiln that was typed, so a script never ages."""

import argparse
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from kiln.build import places
from kiln.cli import _parser
from kiln.errors import KilnError
from kiln.release.ledger import ledger_file

# Where kiln offers nothing, each shell falls back on file names.
SCRIPTS = {
    "bash": """\
_kiln() {
    local typed=("${COMP_WORDS[@]:1:COMP_CWORD}")
    mapfile -t COMPREPLY < <("${1/#\\~/$HOME}" completion bash --words "${typed[@]}" 2>/dev/null)
}
complete -o default -F _kiln kiln""",
    "zsh": """\
_kiln() {
    local -a found
    found=(${(f)"$(${~words[1]} completion zsh --words "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    compadd -a found || _files
}
compdef _kiln kiln""",
    "fish": """\
function __kiln_complete
    set -l words (commandline -opc)
    set -l typed (commandline -ct)
    $words[1] completion fish --words $words[2..] "$typed" 2>/dev/null
end
complete -c kiln -a '(__kiln_complete)'""",
}
_FOLDERS = {"arm": "overlays", "target": "targets"}
_TAKE_A_CHANNEL = ("channel", "ref", "old", "new", "base")


def candidates(words: Sequence[str]) -> list[str]:
    """`words` follow `kiln`, and the last is the one being typed."""
    *before, start = words
    before = [word for word in before if word != "="]  # bash splits --format=compose in three
    start = "" if start == "=" else start
    if not before:
        found: Iterable[str] = [*_parser.commands(), "--help", "--version"]
    else:
        found = _after(before, start) if before[0] in _parser.commands() else ()
    return sorted({word for word in found if word.startswith(start) and (start or word[0] != "-")})


def _after(before: list[str], start: str) -> Iterable[str]:
    parser = _parser.parser_for(before[0])
    waiting: argparse.Action | None = None
    given: dict[str, str] = {}
    places_left = _positionals(parser)
    for word in before:
        if waiting:
            given[waiting.dest], waiting = word, None
        elif word.startswith("-"):
            option = parser._option_string_actions.get(word)
            waiting = option if option and option.nargs != 0 else None
        elif places_left and isinstance(places_left[0], argparse._SubParsersAction):
            parser = places_left[0].choices.get(word, parser)
            places_left = _positionals(parser)
        elif places_left and places_left[0].nargs not in ("*", "+"):
            places_left.pop(0)
    if start.startswith("-") and not waiting:
        shown = [action for action in parser._actions if action.help != argparse.SUPPRESS]
        return [spelling for action in shown for spelling in action.option_strings]
    action = waiting or next(iter(places_left), None)
    return _values(action, given.get("ledger") or parser.get_default("ledger")) if action else ()


def _positionals(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return [action for action in parser._actions if not action.option_strings]


def _values(action: argparse.Action, book: str | Path | None) -> Iterable[str]:
    if action.choices:
        return map(str, action.choices)
    if action.dest in _FOLDERS:
        return [path.stem for path in (places.flake() / _FOLDERS[action.dest]).glob("*.nix")]
    if action.dest in _TAKE_A_CHANNEL and book:
        with suppress(KilnError, OSError):
            return list(ledger_file.read(Path(book)).channels)
    return ()
