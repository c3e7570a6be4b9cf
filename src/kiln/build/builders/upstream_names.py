"""Hold the names in kiln_vllm/upstream.py to the pinned vLLM, and list the arm's features for its record."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from kiln.build.builders import vllm_source
from kiln.build.builders.vllm_source import Source
from kiln.errors import KilnError
from kiln.formats.schema import Json
from kiln_vllm.upstream import TAKEN

_IMPORT = re.compile(r"from (?:kiln_vllm\.upstream|vllm[\w.]*) import (\([^)]*\)|.*)|\bupstream\.(\w+)")
_FROM_UPSTREAM = re.compile(r"^ *from kiln_vllm\.upstream import (\([^)]*\)|.*)", re.MULTILINE)
# A statement, with the file that holds it.
_Found = tuple[ast.AST, str]


def _statements(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
            yield from _statements(ast.iter_child_nodes(node))
        else:
            yield node


def _defines(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        return node.name == name
    targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
    parts = (part for target in targets if target for part in ast.walk(target))
    return any(
        isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store) and part.id == name for part in parts
    )


def _find(source: Source, path: str | None, name: str) -> _Found | None:
    """Where a module's name is defined, through any number of imports."""
    if path is None:
        return None
    package = path.split("/")[:-1]
    for node in reversed(list(_statements(source.tree(path).body))):
        if _defines(node, name):
            return node, path
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom) and (alias.asname or alias.name) == name:
                above = package[: len(package) + 1 - node.level] if node.level else []
                module = ".".join([*above, *filter(None, [node.module])])
                if not module.startswith("vllm"):
                    return node, path
                if (origin := source.path_of(module)) != path:
                    return _find(source, origin, alias.name)
    submodule = source.path_of(".".join([*package, name])) if path.endswith("/__init__.py") else None
    return (source.tree(submodule), submodule) if submodule else None


def _member(source: Source, owner: _Found | None, name: str) -> _Found | None:
    """A class's method, or an attribute that it sets, also where it inherits it."""
    if owner and isinstance(owner[0], ast.Module):
        return _find(source, owner[1], name)
    if not owner or not isinstance(owner[0], ast.ClassDef):
        return None
    node, path = owner[0], owner[1]
    for each in reversed(list(_statements(node.body))):
        if _defines(each, name):
            return each, path
    for each in ast.walk(node):
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store) and each.attr == name:
            return each, path
    bases = (base.value if isinstance(base, ast.Subscript) else base for base in node.bases)
    parents = (_parent(source, path, base) for base in bases)
    return next(filter(None, (_member(source, parent, name) for parent in parents)), None)


def _parent(source: Source, path: str, base: ast.expr) -> _Found | None:
    if isinstance(base, ast.Attribute):  # as in `mk.FusedMoEExperts`, after `import vllm.a.b as mk`
        imports = (node for node in source.tree(path).body if isinstance(node, ast.Import))
        modules = {alias.asname: alias.name for node in imports for alias in node.names}
        return _find(source, source.path_of(modules.get(ast.unparse(base.value), "")), base.attr)
    return _find(source, path, ast.unparse(base))


def _parameters(given: ast.arguments) -> str:
    """Their names and kinds. One with a default ends in `=`."""
    plain = [*given.posonlyargs, *given.args]
    words = [each.arg + "=" * (at >= len(plain) - len(given.defaults)) for at, each in enumerate(plain)]
    words += [f"*{given.vararg.arg}"] if given.vararg else ["*"] * bool(given.kwonlyargs)
    words += [
        each.arg + "=" * bool(default)
        for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
    ]
    words += [f"**{given.kwarg.arg}"] if given.kwarg else []
    return ", ".join(word for word in words if word not in ("self", "cls"))


def describe(source: Source, module: str, dotted: str) -> str | None:
    """The entry that TAKEN should have for this vLLM, or None if it has no such name."""
    name, _, member = dotted.partition(".")
    found = _find(source, source.path_of(module), name)
    found = _member(source, found, member) if member else found
    if found is None:
        return None
    node = found[0]
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return dotted
    is_property = any(ast.unparse(each).endswith(("property", ".setter")) for each in node.decorator_list)
    return dotted if is_property else f"{dotted}({_parameters(node.args)})"


def names_taken_in(folder: Path) -> set[str]:
    texts = (path.read_text(encoding="utf-8") for path in folder.rglob("*.py") if path.name != "upstream.py")
    statements = (" ".join(match) for text in texts for match in _IMPORT.findall(text))
    return {word for statement in statements for word in re.findall(r"\w+", statement)}


def unlisted(folder: Path, taken: Mapping[str, list[str]]) -> list[str]:
    """The names that the folder imports from kiln_vllm.upstream in vain."""
    listed = {re.split(r"\W", entry)[0] for entries in taken.values() for entry in entries}
    texts = (path.read_text(encoding="utf-8") for path in folder.rglob("*.py"))
    imports = ",".join(names for text in texts for names in _FROM_UPSTREAM.findall(re.sub("#.*", "", text)))
    return sorted(set(re.findall(r"(?:^|[(,])\s*(\w+)", imports)) - listed - {"TAKEN"})


def moved(source: Source, taken: Mapping[str, list[str]], users: Mapping[str, set[str]]) -> Iterator[str]:
    """`users` are the names that each part of the image takes. What none of them takes may change freely."""
    for module, entries in taken.items():
        for entry in entries:
            dotted = entry.partition("(")[0]
            affected = [user for user, names in users.items() if dotted.partition(".")[0] in names]
            if affected and (now := describe(source, module, dotted)) != entry:
                change = f"is now {now}\n    and was {entry}" if now else "is gone"
                yield f"{' and '.join(affected)}: {module}'s {dotted} {change}"


def build(spec: Json, out: Path) -> None:
    for user, folder in spec["users"].items():
        if names := unlisted(Path(folder), TAKEN):
            raise KilnError(
                f"{user} imports {', '.join(names)} from kiln_vllm.upstream; "
                "list each under its module in TAKEN, in src/kiln_vllm/upstream.py"
            )
    users = {user: names_taken_in(Path(folder)) for user, folder in spec["users"].items()}
    for feature in spec["features"]:
        users[f"the feature {feature['name']}"] |= feature["extends"].keys()
    with vllm_source.opened(Path(spec["vllm"]), map(Path, spec["patches"])) as source:
        if found := list(moved(source, TAKEN, users)):
            mend = "Make the code fit each change, and then its entry in src/kiln_vllm/upstream.py."
            raise KilnError("\n".join(["vLLM has changed what kiln takes from it:", *found, mend]))
    out.mkdir()
    (out / "record.json").write_text(json.dumps({"features": spec["features"]}))
