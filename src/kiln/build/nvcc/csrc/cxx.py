"""What a C++ file includes, declares, defines and names, read with no compiler.

The reading decides only what to compile. The linker and `link_check` then hold it to the real symbols.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

STRING = r'"(?:[^"\\\n]|\\[\s\S])*"'
_LITERAL = rf"""R"(?P<end>\w*)\([\s\S]*?\)(?P=end)"|{STRING}|'(?:[^'\\\n]|\\\w+|\\.)'"""
_COMMENT_OR_LITERAL = re.compile(rf"(?P<comment>//(?:\\\n|.)*|/\*[\s\S]*?\*/)|{_LITERAL}")
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#(?:\\\r?\n|.)*")
_INCLUDE = re.compile(r'(?m)^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)')
_WORD = re.compile(r"[A-Za-z_]\w*")
_ATTRIBUTE = re.compile(r"(__\w+__|decltype|alignas|[A-Z][A-Z0-9_]+)$")
_CONTROL = {"catch", "for", "if", "constexpr", "switch", "while"}  # an included file may be a function's body
_SCOPE = re.compile(r"\b(namespace\b[\w\s:]*|extern\s*)$")
_PRIVATE = re.compile(r"\b(static|inline|constexpr|__inline__|__forceinline__|template)\b")
_NO_PROTOTYPE = re.compile(r"\b(static|inline|constexpr|typedef|using|operator)\b|\btemplate\s+[^<\s]")
_INSTANTIATION = re.compile(r"\btemplate\s+\w[^;{}()<]*\b(\w+)\s*<")
_MEMBER_TEMPLATE = re.compile(r"(\.|->|::)\s*template\b")
_CALLED = re.compile(r"\b([A-Za-z_]\w*)\s*[(<]")
_EXTERN_VARIABLE = re.compile(r"\bextern\s+(?!template|__shared__)[^;(){}]*?(\w+)\s*(?:\[[^;]*)?;")


@dataclass
class Outline:
    includes: list[str]
    text: str
    """With its comments blanked."""
    prototypes: list[tuple[str, int, int]] = field(default_factory=list)
    """The name, start and end of each function's declaration that has no body."""
    defined: set[str] = field(default_factory=set)
    exported: set[str] = field(default_factory=set)
    """The defined functions that another unit can call."""
    instantiated: set[str] = field(default_factory=set)
    """Templates with an explicit instantiation, `extern` or not."""
    declared: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    """Every name outside the prototypes."""
    called: set[str] = field(default_factory=set)
    """Those of them that stand before a bracket. A class or a macro declares a function in that way too."""


def blank(text: str) -> str:
    return "\n".join(" " * len(line) for line in text.split("\n"))


def without_comments(text: str) -> str:
    return _COMMENT_OR_LITERAL.sub(lambda match: blank(match[0]) if match["comment"] else match[0], text)


def without_literals(text: str) -> str:
    return _COMMENT_OR_LITERAL.sub(lambda match: blank(match[0]), text)


def words(text: str) -> set[str]:
    return set(_WORD.findall(text))


@functools.cache
def outline(source: str) -> Outline:
    text = without_comments(source)
    found = Outline(_INCLUDE.findall(text), text)
    bare = without_literals(text)
    code = _DIRECTIVE.sub(lambda match: blank(match[0]), bare)
    for start, end, is_hidden in _statements(code):
        if not (head := function(code[start:end])):
            continue
        before, name = head
        if code[end] == "{":
            found.defined.add(name)
            if not is_hidden and not _PRIVATE.search(re.sub(r"template\s*<\s*>", "", before)):
                found.exported.add(name)
        elif before.strip() and not _NO_PROTOTYPE.search(before):
            start = end - len(code[start:end].lstrip())
            found.declared.add(name)
            if "#" not in bare[start:end]:
                found.prototypes.append((name, start, end + 1))
    found.declared |= set(_EXTERN_VARIABLE.findall(code))
    found.instantiated = set(_INSTANTIATION.findall(_MEMBER_TEMPLATE.sub(" ", bare.replace("\\\n", " "))))
    rest = _INCLUDE.sub("", _less(bare, [span[1:] for span in found.prototypes]))
    found.words, found.called = words(rest), set(_CALLED.findall(rest))
    return found


def meaning(found: Outline, used: set[str]) -> str:
    """A header's text, less what a unit that names only `used` cannot see: comments and other prototypes."""
    text = _less(found.text, [(start, end) for name, start, end in found.prototypes if name not in used])
    text = "".join(f"{line.strip()}\n" for line in text.split("\n") if line.strip())
    count = 1
    while count:
        text, count = re.subn(r"(?m)^#\s*if.*\n(#\s*el.*\n)*#\s*endif.*\n", "", text)
    return text


def _less(text: str, spans: list[tuple[int, int]]) -> str:
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _statements(code: str) -> Iterator[tuple[int, int, bool]]:
    """Each statement at namespace level, up to its `;` or `{`, and whether its namespace is anonymous."""
    scopes: list[bool] = []
    start = depth = brackets = 0
    for mark in re.finditer(r"[;{}()]", code):
        at, sign = mark.start(), mark[0]
        if depth:
            # The branches of an #if may each open a brace. A closing one in the first column settles it.
            if sign in "{}":
                depth = depth + 1 if sign == "{" else 0 if code[at - 1] == "\n" else depth - 1
            start = at + 1
        elif sign in "()":
            brackets = max(0, brackets + (1 if sign == "(" else -1))
        elif brackets and sign != ";":
            continue
        elif sign == "}":
            scopes, start = scopes[:-1], at + 1
        else:
            if sign == "{" and _SCOPE.search(code, start, at):
                scopes.append(code[start:at].split()[-1] == "namespace")
            else:
                yield start, at, any(scopes)
                depth = int(sign == "{")
            start, brackets = at + 1, 0


def function(statement: str, ignore_macros: bool = True) -> tuple[str, str] | None:
    """What stands before a function's name, and the name."""
    flat, count = statement, 1
    while count:  # empty every <...> and (...), from the inside out
        flat, count = re.subn(
            r"<[^<>()]*>|\([^()]*\)",
            lambda match: ("\1" if match[0][0] == "(" else " ") + " " * (len(match[0]) - 1),
            flat,
        )
    for call in re.finditer(r"(\w+)\s*\x01", flat):
        if not (ignore_macros and _ATTRIBUTE.match(call[1])):
            is_none = call[1] in _CONTROL or "=" in flat[: call.start()]
            return None if is_none else (statement[: call.start()], call[1])
    return None
