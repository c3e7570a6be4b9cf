"""A checkout whose wheels are a few small ones, on an index on loopback."""

import contextlib
import json
import tarfile

from kiln.build.pins import lockfile
from tests.host.build.checkout import Checkout, scratch_cache
from tests.support.package_index import Index, pip_settings, served

LOCKS = "nix/locks"
WANTED = f"{LOCKS}/wanted.toml"
AS_OF, SINCE = "2026-06-01T00:00:00Z", "2026-07-01T00:00:00Z"
NEEDS = ("torch", "requests<3", "nvidia-cuda-runtime")
CSRC = {
    "csrc/quantization/marlin/marlin.cu": "// reduce\n",
    "csrc/other.cu": "// other\n",
    "csrc/torch_bindings.cpp": 'm.def("gptq_marlin_repack()"); m.def("awq_marlin_repack()");',
    "csrc/moe/torch_bindings.cpp": 'm.def("moe_wna16_marlin_gemm()");',
}
PYTHON = {"vllm/__init__.py": "", "vllm/engine.py": "x = 1\n"}


def vllm_tree(folder, **changes):
    for name, text in (CSRC | PYTHON | changes).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def release(index, version, *requires, files=PYTHON, **options):
    index.add("vllm", version, *requires, files=files, **options)
    with tarfile.open(index.publish(index.folder / f"vllm-{version}.tar.gz", **options), "w:gz") as sdist:
        sdist.add(vllm_tree(index.folder / f"release-{version}"), f"vllm-{version}")


class Site:
    def __init__(self, checkout, public, env, stack):
        self.checkout, self.public, self.env, self.stack = checkout, public, env, stack
        self.root = checkout.root

    def index(self, name, certificate=None, **options):
        return self.stack.enter_context(served(Index(self.root.parent / name, **options), certificate))

    def want(self, *specs):
        listed = "".join(f"{json.dumps(str(spec))}, " for spec in specs)
        self.checkout.edit(WANTED, "[wheels]\npypi = [", f"[wheels]\npypi = [{listed}")

    def text(self):
        return {path.name: path.read_text() for path in (self.root / LOCKS).rglob("*.*")}

    def pins(self):
        return {(pin.kind, pin.name): pin for pin in lockfile.read(self.root / LOCKS / "wheels.json")}

    def lock(self, *arguments, **env):
        """The moves by name, and what was said besides."""
        done = self.checkout.kiln("lock", "--json", *arguments, env=self.env | env)
        assert done.returncode == 0, done.stderr
        return {each["name"]: each["new"] for each in json.loads(done.stdout)["changes"]}, done.stderr

    def refused(self, *arguments, status=1, **env):
        before = self.text()
        done = self.checkout.kiln("lock", *arguments, env=self.env | env)
        assert (done.returncode, self.text()) == (status, before), done.stderr
        assert "Traceback" not in done.stderr
        assert "hunter2" not in done.stderr
        return done.stderr


@contextlib.contextmanager
def opened(flake, tmp_path):
    """Only [wheels] is left with anything to resolve on an index."""
    checkout = Checkout(flake, tmp_path / "checkout")
    locks = checkout.root / LOCKS
    text = (locks / "wanted.toml").read_text()
    kept = text[text.index("\n[system]") : text.index("\n[wheels]")]
    kept += text[text.index("\n[build]") : text.index("\n[csrc]")]
    tables = '[wheels]\npypi = ["vllm=={vllm}"]\nsdists = ["vllm"]\n[check]\n[host]\n[tools]\n'
    (locks / "wanted.toml").write_text(f'vllm = "1.0"\nas-of = "{AS_OF}"\n{kept}\n{tables}')
    for lock in locks / "system.json", locks / "build.json":
        lockfile.restamp(lock, lockfile.request(lock)["as-of"], AS_OF)
    (locks / "wheels.json").unlink()
    with contextlib.ExitStack() as stack:
        public = stack.enter_context(served(Index(tmp_path / "public")))
        release(public, "1.0", *NEEDS)
        for package in (
            ("torch", "2.0"),
            ("nvidia-cuda-runtime", "13.0"),
            ("urllib3", "1.0"),
            ("idna", "1.0"),
        ):
            public.add(*package)
        public.add("requests", "2.0", "urllib3", "idna")
        env = pip_settings(index_url=public.url) | {"KILN_CACHE": str(scratch_cache(tmp_path / "cache"))}
        site = Site(checkout, public, env, stack)
        site.lock("--sync")
        yield site
