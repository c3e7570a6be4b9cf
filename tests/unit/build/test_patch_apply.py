import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.build.patching.apply import apply_series
from kiln.build.patching.model import EXECUTABLE, LINK, PLAIN, File, PatchError
from kiln.build.patching.parse import parse
from kiln.build.patching.write import diff

FILE = b"one\n\nthree\nfour\n"
HEAD = b"Why: a reason.\n\n--- a/vllm/x.py\n+++ b/vllm/x.py\n"
PATCH = HEAD + b"@@ -1,4 +1,4 @@\n one\n \n-three\n+3\n four\n"
PATCHED = {"vllm/x.py": File(b"one\n\n3\nfour\n")}


def apply(patch, file=FILE):
    return apply_series([("mine.patch", patch)], {"vllm/x.py": file and File(file)}.get)


@pytest.mark.parametrize(
    "patch",
    [
        PATCH,
        PATCH.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + PATCH,
        PATCH.decode().replace("\n", "\r\n").encode("utf-16"),
        PATCH.replace(b"\n \n", b"\n\n"),
        PATCH.rstrip(),
        PATCH + b"\n\n",
        PATCH.replace(b"x.py\n", b"x.py\t2026-01-01 00:00:00\n"),
        PATCH.replace(b"--- a", b"---\n x.py | 2 +-\n\ndiff --git a/vllm/x.py b/vllm/x.py\n--- a")
        + b"-- \n2.39.5\n",
    ],
    ids=["plain", "crlf", "bom", "utf-16", "stripped", "no-newline", "blank-lines", "diff-u", "format-patch"],
)
def test_a_patch_applies_as_tools_and_editors_save_it(patch):
    assert apply(patch) == PATCHED


def test_each_patch_sees_the_result_of_those_before_it():
    second = HEAD + b"@@ -3 +3,2 @@\n 3\n+3.5\n"
    series = [("first", PATCH), ("second", second)]
    assert apply_series(series, {"vllm/x.py": File(FILE)}.get) == {
        "vllm/x.py": File(b"one\n\n3\n3.5\nfour\n")
    }


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"zero\n" + FILE, "vllm/x.py, hunk 1: its lines are at 2, not 1; `kiln patch refresh`"),
        (FILE.replace(b"four", b"4"), "vllm/x.py, hunk 1: line 4 is '4', expected 'four'"),
        (b"one\n", "the file ends at line 1"),
        (None, "there is no file vllm/x.py"),
    ],
    ids=["offset", "fuzz", "short", "absent"],
)
def test_a_patch_that_does_not_fit_exactly_is_named(file, message):
    with pytest.raises(PatchError, match=f"^mine.patch does not apply: .*{message}"):
        apply(PATCH, file)


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (b"Why: only words.\n", "holds no unified diff"),
        (PATCH + b"+five\n", "line 11: this line is outside any hunk"),
        (PATCH.replace(b"-1,4", b"-1,9"), "does not match the counts"),
        (PATCH + PATCH[len(HEAD) :], "starts before the end of the one above"),
        (HEAD, "expected a hunk's first line"),
        (PATCH.replace(b"b/vllm", b"b/../vllm"), "not a path inside site-packages"),
        (PATCH.replace(b"b/vllm/x.py", b"/dev/null"), "holds more than the patch removes"),
        (PATCH.replace(b"b/vllm/x.py", b"b/vllm/.wh.x.py"), "not a path inside site-packages"),
        (PATCH + b"diff --git a/y b/z\nrename from y\nrename to z\n", "there is no file y"),
        (PATCH + b"diff --git a/y b/y\nindex 1234567..89abcde 100644\n", "the change to y is missing"),
        (PATCH + b"-- \n@@ -9 +9 @@\n-a\n+b\n", "this hunk belongs to no file"),
        (b"diff --git a/y b/y\nindex 12..34\nGIT binary patch\nliteral 9\nAxxxxx\n\n", "is damaged"),
        (PATCH.replace(b"b/vllm/x.py", rb'"b/vllm/\x.py"'), "line 3: a file's name here is not quoted"),
        (PATCH + b"old mode 100644\nnew mode 100755\n", "line 11: this line belongs to no file's diff"),
        (PATCH + b"diff --git a/y b/y\n", "is the patch cut short"),
        (b"--- /dev/null\n+++ b/vllm/x.py\n@@ -0,0 +1 @@\n+x\n", "already exists"),
    ],
)
def test_a_malformed_patch_is_refused(patch, message):
    with pytest.raises(PatchError, match=message):
        apply(patch)


texts = st.lists(st.sampled_from([b"a\n", b"b\n", b"\n", b"-- c\n", b"++ d\n", b"\r\n", b"\x0c", b"e"])).map(
    b"".join
)


files = st.builds(File, texts | st.binary(max_size=80), st.sampled_from([PLAIN, PLAIN, EXECUTABLE, LINK]))
paths = st.sampled_from(
    ["vllm/x.py", "vllm/a b.py", "vllm/café.json", 'vllm/"\\\t\n', "vllm/\udcff", "top.pth"]
)
trees = st.dictionaries(paths, files, max_size=3)


@given(before=trees, after=trees, renamed=st.dictionaries(paths, paths))
def test_a_written_diff_applies_and_gives_the_files(before, after, renamed):
    patch = diff(before.get, dict.fromkeys(before) | after, renamed)
    result = before | (apply_series([("mine.patch", patch)], before.get) if patch else {})
    assert {path: file for path, file in result.items() if file} == after


@pytest.mark.parametrize("line", ["diff --git", "new file mode"])
def test_a_header_line_pasted_from_a_page_is_refused(line):
    text = "diff --git a/x b/x\nnew file mode 100755\n--- /dev/null\n+++ b/x\n@@ -0,0 +1 @@\n+x\n"
    assert parse("p", text.encode()).files[0].mode == "100755"
    with pytest.raises(PatchError, match="has a no-break space"):
        parse("p", text.replace(line, line.replace(" ", "\N{NO-BREAK SPACE}")).encode())
