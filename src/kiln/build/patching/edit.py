"""Edit one patch in an unpacked copy of what it applies to, and write it back."""

import hashlib
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from kiln.build.patching import folder
from kiln.build.patching.locate import locate
from kiln.build.patching.model import Changed, File, is_compiled, over
from kiln.build.patching.parse import HUNK_LINE, normalise, parse, read
from kiln.build.patching.pinned import Pinned
from kiln.build.patching.write import diff
from kiln.errors import KilnError
from kiln.system import textfile
from kiln.system.files import new_folder, write

HEADER = "header.txt"
REJECTS = "conflicts.rej"
TREES = ".edit"
_BASE = ".base"
_SAVED = ".saved"  # the tree's stamp and the patch's, as they were when the two last agreed
_LITTER = re.compile(r"(^|/)(__pycache__/|\.|#)|(~|\.(orig|rej|bak))$")


def patches_before(patch: Path, series: Mapping[str, Sequence[Path]]) -> Sequence[Path]:
    """What `patch` is written against: its place in the first arm that has it, or all of control."""
    for paths in series.values():
        if patch in paths:
            return paths[: paths.index(patch)]
    return series["control"]


def open_tree(
    tree: Path, pinned: Pinned, earlier: Sequence[Path], patch: Path, extra: Sequence[str] = ()
) -> list[str]:
    """Unpack vLLM, the `extra` packages and any that the patch changes. Returns the hunks with no place."""
    if tree.exists():
        raise KilnError(f"{tree} is already open; save it with `kiln patch save {patch.stem}`, or delete it")
    base = applied(pinned, earlier)
    header, changed, conflicts, tops = b"Why:\n\nDrop when:\n", dict(base), [], {"vllm", *extra}
    if patch.exists():
        parsed = read(patch)
        placement = locate(parsed, over(base, pinned.read), pinned.search)
        header, changed, conflicts = parsed.header, base | placement.files, placement.conflicts
        tops |= {_top(path) for change in parsed.files for path in (change.path, change.source) if path}
    for top in extra:
        if not _unpatched(pinned, changed, {top}):
            raise KilnError(f"the image has no package {top}; give the name that Python imports, or csrc")
    if any(is_compiled(top) or is_compiled(f"{top}/") for top in tops):
        tops |= {"CMakeLists.txt", "cmake", "csrc"}
    before = _unpatched(pinned, base, tops)
    files = before | {path: file for path, file in changed.items() if _top(path) in tops}
    stamp = "\n".join([_stamp(before), *sorted(tops)])
    if conflicts:
        listed = "".join(f"    {conflict}\n" for conflict in conflicts)
        note = f"Make these changes of the patch below by hand, then delete this file.\n{listed}\n"
        files[REJECTS] = File(
            note.encode(errors="surrogateescape") + normalise(textfile.read_bytes(patch), patch.name)
        )
    with new_folder(tree) as partial:  # saving half a tree would lose most of the patch
        folder.write(partial, files | {HEADER: File(header), _BASE: File(stamp.encode())})
        _mark_saved(partial, patch)
        (tree.parent / ".gitignore").write_text("*\n")
    return conflicts


def save_tree(tree: Path, pinned: Pinned, earlier: Sequence[Path], patch: Path) -> None:
    """Write what the tree holds beyond the earlier patches to `patch`."""
    if not (tree / _BASE).exists():
        raise KilnError(f"{tree} is not open; run `kiln patch edit {patch.stem}` first")
    if (tree / REJECTS).exists():
        raise KilnError(
            f"saving would drop the hunks that {tree / REJECTS} lists; make them, then delete that file"
        )
    if _marks(tree)[1:] not in ([], [_patch_stamp(patch)]):
        raise KilnError(f"{patch} has changed since {tree} was opened, {_reopen(patch)}")
    stamp, *tops = (tree / _BASE).read_text().split("\n")
    before = _unpatched(pinned, applied(pinned, earlier), set(tops))
    if stamp != _stamp(before):
        raise KilnError(f"vLLM or an earlier patch has changed since {tree} was opened, {_reopen(patch)}")
    old = read(patch).files if patch.exists() else ()
    own = {change.path: change.source or change.path for change in old}
    found = {path for path in folder.paths(tree) if path in own or not _LITTER.search(path)} - {HEADER}
    if strays := sorted(path for path in found if _top(path) not in tops):
        mend = f", or open the patch with `--with {_top(strays[0])}`" if "/" in strays[0] else ""
        raise KilnError(f"{tree / strays[0]} is outside what was unpacked; move it away{mend}")
    body = diff(before.get, {path: folder.read(tree, path) for path in found | before.keys()}, own)
    if not body:
        raise KilnError(f"{tree} holds no change; to drop a patch, take it out of its overlay and delete it")
    header = normalise(textfile.read_bytes(tree / HEADER), HEADER).replace(b"\r\n", b"\n").strip()
    if missing := missing_paragraphs(header):
        raise KilnError(f"{tree / HEADER} needs a paragraph that starts with {missing[0]!r}")
    data = header + b"\n\n" + body
    parse(patch.name, data)  # a header may hold something that reads as a diff
    write(patch, data)
    _mark_saved(tree, patch)


def require_saved(root: Path) -> None:
    """A build reads the patches, so it would leave out an edit that is only in a tree."""
    for tree in sorted(base.parent for base in (root / TREES).glob(f"[!.]*/{_BASE}")):
        if _marks(tree)[:1] != [_tree_stamp(tree)]:
            raise KilnError(
                f"{tree} has unsaved changes; run `kiln patch save {tree.name}`, or delete the folder"
            )


def _reopen(patch: Path) -> str:
    return (
        "and saving would undo that; "
        f"move the folder aside, run `kiln patch edit {patch.stem}` and copy your changes over"
    )


def _marks(tree: Path) -> list[str]:
    return (tree / _SAVED).read_text().split() if (tree / _SAVED).exists() else []


def _mark_saved(tree: Path, patch: Path) -> None:
    write(tree / _SAVED, f"{_tree_stamp(tree)} {_patch_stamp(patch)}")


def _tree_stamp(tree: Path) -> str:
    paths = (path for path in folder.paths(tree) if not _LITTER.search(path))
    return _stamp({path: file for path in paths if (file := folder.read(tree, path))})


def _patch_stamp(patch: Path) -> str:
    """The same after `kiln patch refresh`, which changes only line numbers."""
    text = normalise(textfile.read_bytes(patch), patch.name) if patch.exists() else b""
    return hashlib.sha256(HUNK_LINE.sub(b"", text)).hexdigest()


def missing_paragraphs(header: bytes) -> list[str]:
    labels = ("Why:", "Drop when:")
    return [label for label in labels if not re.search(rb"(?m)^%s *\n?\S" % label.encode(), header)]


def applied(pinned: Pinned, patches: Sequence[Path]) -> Changed:
    """What these patches change, wherever their lines have moved."""
    changed: Changed = {}
    for path in patches:
        placement = locate(read(path), over(changed, pinned.read))
        if placement.conflicts:
            raise KilnError(
                f"{path.name} comes first and conflicts ({placement.conflicts[0]}); "
                f"mend it with `kiln patch edit {path.stem}`"
            )
        changed |= placement.files
    return changed


def _top(path: str) -> str:
    return path.partition("/")[0]


def _unpatched(pinned: Pinned, base: Changed, tops: set[str]) -> dict[str, File]:
    paths = {path for top in tops for path in [*pinned.under(top)] or [top]}
    paths |= {path for path in base if _top(path) in tops}
    patched = over(base, pinned.read)
    return {path: file for path in sorted(paths) if (file := patched(path))}


def _stamp(files: Mapping[str, File]) -> str:
    sums = [(path, file.mode, zlib.crc32(file.data)) for path, file in files.items()]
    return hashlib.sha256(repr(sums).encode()).hexdigest()
