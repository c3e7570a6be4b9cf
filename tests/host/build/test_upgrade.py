"""`kiln upgrade` between small releases of vLLM: where it stops, how it goes on, and how it is undone."""

import shutil

from tests.host.build.small_index import NEEDS, PYTHON, SINCE, opened, release

HEADER = "Why: a test.\n\nDrop when: it ends.\n\n"
NEW_FILE = "--- /dev/null\n+++ b/vllm/{}.py\n@@ -0,0 +1 @@\n+new = True\n"
EDIT = "--- a/vllm/engine.py\n+++ b/vllm/engine.py\n@@ -1 +1 @@\n-x = 1\n+x = 2\n"


def test_it_stops_for_a_conflict_and_a_moved_name_goes_on_and_is_undone_exactly(flake, tmp_path):
    with opened(flake, tmp_path) as site:
        checkout = site.checkout
        for number, patch in enumerate(sorted((site.root / "patches").glob("*.patch"))):
            patch.write_text(HEADER + NEW_FILE.format(f"added_{number}"))
        (site.root / "patches/marlin-moe-sm90.patch").write_text(HEADER + EDIT)
        checkout.commit()
        changed = PYTHON | {"vllm/engine.py": "x = 10\n"}
        release(site.public, "1.1", *NEEDS, "idna>=2", files=changed, uploaded=SINCE)
        for name, version in ("vllm", "1.2rc1"), ("idna", "2.0"), ("torch", "3.0"):
            site.public.add(name, version, uploaded=SINCE)

        def stopped(*arguments):
            done = checkout.kiln("upgrade", *arguments, env=site.env)
            assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
            return done.stderr

        assert "no upgrade to undo" in stopped("--undo")
        assert "has no vllm 9" in stopped("9")
        said = stopped(site.public.address.replace("://", "://me:hunter2@") + "/no.whl", "--source", tmp_path)
        assert ("no.whl" in said, "hunter2" in said) == (True, False)
        assert checkout.git("status", "--porcelain") == ""

        assert "vllm/engine.py, hunk 1" in stopped()
        checkout.git("checkout", ".")  # going on must move the pins again
        assert "vllm/engine.py, hunk 1" in stopped()
        versions = {name: site.pins()["wheel", name].version for name in ("vllm", "idna", "torch")}
        assert versions == {"vllm": "1.1", "idna": "2.0", "torch": "2.0"}

        release(site.public, "1.3", *NEEDS)  # an upgrade that has begun keeps its version
        tree = site.root / ".edit/marlin-moe-sm90"
        checkout.kiln("patch", "edit", tree.name, env=site.env)
        (tree / "vllm/engine.py").write_text("x = 20\n")
        (tree / "conflicts.rej").unlink()
        assert "has unsaved changes" in stopped()
        assert checkout.kiln("patch", "save", tree.name, env=site.env).returncode == 0
        shutil.rmtree(tree)
        said = stopped()
        assert "vLLM has changed what kiln takes from it" in said
        assert "the feature " in said
        assert site.pins()["wheel", "vllm"].version == "1.1"

        assert checkout.kiln("upgrade", "--undo", env=site.env).returncode == 0
        assert checkout.git("status", "--porcelain") == ""
        (mended,) = site.root.glob(".upgrade/undone-*/patches/*")
        assert "+x = 20" in mended.read_text()
