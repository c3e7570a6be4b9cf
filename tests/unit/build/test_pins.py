"""Lock files, wanted.toml, and what a wheel says of itself."""

import ast
import hashlib
import zipfile
from pathlib import Path

import pytest

from kiln.build import places
from kiln.build.locking.project import Project
from kiln.build.pins import cuda, local, lockfile, wanted, wheels
from kiln.build.pins.lockfile import Pin
from kiln.errors import KilnError
from tests.support.package_index import wheel

SAMPLES = Path(__file__).parents[2] / "samples"
FILE = "tiny-1.0-py3-none-any.whl"
PIN = Pin("wheel", "tiny", "1.0", FILE, hashlib.sha256(b"real").hexdigest(), 4)
WANTED = """vllm = "0.35.0"
as-of = "2026-12-25T00:00:00Z"
[system]
[seed]
[wheels]
pypi = ["vllm=={vllm}"]
[build]
[check]
with-project = true
[host]
[tools]
"""


def requests(path):
    return wanted.requests(wanted.load(path), ["packaging"])


def test_only_the_program_that_kilns_own_pip_runs_imports_pip():
    def imports(path):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        names = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        return {part for name in names for part in name.split(".")}

    sources = {path.name: imports(path) for path in places.PACKAGE.rglob("*.py") if "pip" in path.read_text()}
    assert [name for name, found in sources.items() if found & {"pip", "pip_session"}] == ["pip_session.py"]
    dependencies = wanted.read_toml(places.flake() / "pyproject.toml")["project"]["dependencies"]
    assert not [spec for spec in dependencies if spec.startswith("pip")]


def test_a_lock_file_reads_back(tmp_path):
    conda = Pin("conda", "bash", "5", "bash-5-0.conda", "0" * 64, 1, "linux-64")
    lockfile.write(tmp_path / "tools/x.json", {"conda": ["bash"]}, [PIN, conda])
    assert lockfile.read_all([tmp_path]) == [conda, PIN]


@pytest.mark.parametrize("sample", ["locks-1/build.json", "locks-2/wheels.json"])
def test_a_lock_of_each_version_opens_whole(tmp_path, sample):
    lockfile.write(
        tmp_path / "again.json", lockfile.request(SAMPLES / sample), lockfile.read(SAMPLES / sample)
    )
    assert lockfile.load(tmp_path / "again.json") == lockfile.load(SAMPLES / sample) | {"schema": 2}


def test_a_users_wanted_file_still_asks_what_its_lock_answers():
    whole = wanted.load_over(wanted.load(SAMPLES / "locks-1/wanted.toml"), SAMPLES / "locks-2/wanted.toml")
    locked = lockfile.request(SAMPLES / "locks-2/wheels.json")
    assert wanted.requests(whole, [])["wheels"] | {"over": locked["over"]} == locked


def test_the_first_wanted_file_still_asks_what_its_locks_answer():
    folder = SAMPLES / "locks-1"
    cli = lockfile.request(folder / "host/cli.txt")
    asked = wanted.requests(wanted.load(folder / "wanted.toml"), cli["pypi"])
    assert (asked["build"], asked["host/cli"]) == (lockfile.request(folder / "build.json"), cli)
    assert ("pip", "26.3.1") in lockfile.versions(folder / "host/cli.txt")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<<<<<<< HEAD", "not valid JSON"),
        ('{"schema": 3}', "upgrade kiln"),
        ('{"schema": 1, "pins": [{}]}', "sha256"),
        (
            '{"schema": 1, "pins": [{"kind": "wheel", "name": "a", "version": "1", "file": "../a", '
            f'"sha256": "{PIN.sha256}", "size": 0}}]}}',
            "plain file name",
        ),
    ],
)
def test_a_damaged_lock_file_is_named(tmp_path, text, cause):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(KilnError, match=rf"x\.json.*{cause}"):
        lockfile.read(tmp_path / "x.json")


@pytest.mark.parametrize(
    "text", [WANTED, "\ufeff" + WANTED.replace("\n", "\r\n"), WANTED.replace("\n", "\n  ")]
)
def test_wanted_fills_in_the_version_and_the_project(tmp_path, text):
    (tmp_path / "wanted.toml").write_bytes(text.encode())
    wanted.assign(tmp_path / "wanted.toml", "vllm", "0.36.0")
    asked = requests(tmp_path / "wanted.toml")
    assert (asked["wheels"]["pypi"], asked["check"]["pypi"]) == (["vllm==0.36.0"], ["packaging"])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("pypi =", "pipy =", "unknown key 'wheels.pipy'"),
        ("[build]\n", "", "lacks build"),
        ("T00:00:00Z", "", "as-of"),
        ("with-project = true", 'agrees-with = "Wheels"', "agrees-with must name"),
        ('["vllm=={vllm}"]', '"vllm"', "wheels.pypi must be a list"),
        ('"0.35.0"', "0.35", "vllm must be text"),
        ("vllm=={vllm}", "acme @ https://me:hunter2@host.invalid/a-1-py3-none-any.whl", "a lock never holds"),
        ("vllm=={vllm}", "--extra-index-url https://hunter2@host.invalid/simple", "a lock never holds"),
        ("vllm=={vllm}", "./acme-1.0.tar.gz", "neither a requirement"),
        ("[system]", '[system]\nconda = ["other::jq"]', "a lock never holds"),
        ("[system]", '[system]\noverride = ["jq"]', "override needs pypi"),
        ("[system]", 'vllm-wheel = { file = "a", sha256 = "b" }\n[system]', "go together"),
    ],
)
def test_a_slip_in_wanted_is_named(tmp_path, old, new, cause):
    (tmp_path / "wanted.toml").write_text(WANTED.replace(old, new))
    with pytest.raises(KilnError, match=cause) as raised:
        requests(tmp_path / "wanted.toml")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("spec", "path", "extras"),
    [
        (f"wheels/{FILE}", f"wheels/{FILE}", ""),
        (f"./my wheels/{FILE}[fast]", f"my wheels/{FILE}", "[fast]"),
        (f"tiny[a,b] @ file:///my%20wheels/{FILE}", f"/my wheels/{FILE}", "[a,b]"),
    ],
)
def test_each_spelling_of_a_local_wheel(spec, path, extras):
    assert wanted.local_wheel(spec) == (Path(path), extras)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2026-12-25", "2026-12-26"),
        ("[build]", '[build]\nconda = ["jq"]'),
        ("[wheels]", '[wheels]\nsdists = ["vllm"]'),
    ],
)
def test_any_edit_that_an_image_would_lack_waits_for_a_lock(tmp_path, old, new):
    (tmp_path / "wanted.toml").write_text(WANTED)
    for name, request in requests(tmp_path / "wanted.toml").items():
        lockfile.write(tmp_path / f"{name}.json", request)
    assert Project(tmp_path, tmp_path).is_locked()
    (tmp_path / "wanted.toml").write_text(WANTED.replace(old, new))
    assert not Project(tmp_path, tmp_path).is_locked()


@pytest.mark.parametrize("spoil", [lambda data: data[:-30], lambda data: data.replace(b"sound", b"wrong")])
def test_a_damaged_wheel_is_not_pinned(tmp_path, spoil):
    with zipfile.ZipFile(path := tmp_path / FILE, "w") as archive:
        archive.writestr("tiny.py", "sound")
    assert local.wheel(path).name == "tiny"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(KilnError, match="is not a whole wheel"):
        local.wheel(path)


def test_the_wheel_that_fits_best_is_chosen():
    tags = ["py3-none-any", "cp312-cp312-manylinux_2_28_x86_64", "cp312-cp312-manylinux_2_39_x86_64"]
    pins = [Pin("wheel", "x", "1+cu", f"x-1+cu-{tag}.whl", tag, 0) for tag in tags]
    assert wheels.best_wheel(pins, "3.12", "2.34") == pins[1]
    with pytest.raises(KilnError, match=f"no wheel .* it has {pins[2].file}".replace("+", ".")):
        wheels.best_wheel(pins[2:], "3.12", "2.34")


@pytest.mark.parametrize(
    ("name", "version", "majors"),
    [
        ("nvidia-nccl-cu12", "2.30.7", {"12"}),
        ("cupy-cuda12x", "13.6.0", {"12"}),
        ("vllm", "0.36.0.dev1+gabc1234.cu129", {"12"}),
        ("torch", "2.14.1+cu130", {"13"}),
        ("nvidia-curand", "10.4.0.35", set()),
        ("nvidia-cusolver", "12.0.4.66", set()),
    ],
)
def test_the_cuda_that_a_name_states(name, version, majors):
    assert cuda.by_name(Pin("wheel", name, version, "", "", 0)) == majors


def test_the_cuda_that_a_library_links_to(tmp_path):
    strings = b"\x7fELF\0libc.so.6\0libcudart.so.12\0"
    assert cuda.by_contents(wheel(tmp_path, "a", "1", files={"a/ops.abi3.so": strings})) == {"12"}
    assert cuda.by_contents(wheel(tmp_path, "b", "1", files={"b/notes.txt": strings})) == set()
