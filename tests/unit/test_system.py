import io
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from kiln.errors import KilnError
from kiln.system import files, locks, programs, progress, text


def test_a_write_is_whole_or_absent(tmp_path):
    path = tmp_path / "file"
    files.write(path, "old")
    path.chmod(0o600)
    with pytest.raises(ZeroDivisionError), files.replacing(path) as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert path.read_text() == "old"
    files.write(path, b"")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("", 0o600)
    assert list(tmp_path.iterdir()) == [path]


def test_a_second_writer_gives_up_and_leaves_the_first_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "WAIT_SECONDS", 0.1)
    path = tmp_path / "file"
    with files.replacing(path) as file:
        file.write(b"first")
        with pytest.raises(locks.Busy, match=r"writing .*file.* 0\.1 s"), files.replacing(path):
            pass
    assert path.read_text() == "first"


def test_a_lock_is_refused_while_held_and_free_afterwards(tmp_path):
    path = tmp_path / "new/lock"
    refused = pytest.raises(locks.Busy, match="another kiln is testing")
    with locks.held(path, "testing", timeout=0), refused, locks.held(path, "testing", timeout=0):
        pass
    with locks.held(path, "testing", timeout=0):
        pass


def test_a_folder_is_whole_or_absent(tmp_path):
    path = tmp_path / "folder"
    with files.new_folder(path) as fresh:
        (fresh / "old").touch()
    path.rename(tmp_path / ".folder.old")  # as a kill between the two renames leaves it
    with pytest.raises(ZeroDivisionError), files.new_folder(path, replace=True) as fresh:
        (fresh / "half").touch()
        raise ZeroDivisionError
    assert os.listdir(path) == ["old"]  # noqa: PTH208
    with files.new_folder(path, replace=True) as fresh:
        (fresh / "new").touch()
    assert sorted(tmp_path.rglob("*")) == [path, path / "new"]


def python(code, **options):
    return programs.run([sys.executable, "-c", code], **{"timeout": 120, **options})


def test_a_programs_outputs_and_status_come_back():
    code = "import sys; print(input(), flush=True); sys.exit('bad')"
    done = python(code, stdin=b"hello")
    assert (done.status, done.output, done.errors) == (1, "hello\n", "bad\n")
    with pytest.raises(KilnError, match=r"cannot greet: python\S* exited with status 1: bad"):
        done.require("cannot greet")
    for output in ("merged", "file"):
        assert python(code, stdin=b"hello", output=output).output == "hello\nbad\n"


def test_a_missing_program_is_named():
    with pytest.raises(programs.CannotRun, match="cannot run /no/such: No such file"):
        programs.run(["/no/such"], timeout=1)


def test_a_program_that_runs_out_of_time_is_stopped():
    pids = []
    done = python("import time; time.sleep(600)", timeout=0.2, on_start=pids.append)
    assert (done.status, done.describe()) == (None, "ran out of time after 0.2 s")
    assert not Path(f"/proc/{pids[0]}").exists()


def test_stopping_a_group_reaches_a_child_that_ignores_sigterm():
    code = (
        f"import os, signal, time; signal.signal({signal.SIGTERM:d}, signal.SIG_IGN)\n"
        "os.fork() or print('up', flush=True); time.sleep(600)"
    )
    start = time.monotonic()
    with programs.started([sys.executable, "-c", code], stdout=programs.PIPE, own_group=True) as process:
        assert process.stdout.readline() == b"up\n"
        pipe = os.dup(process.stdout.fileno())
    assert os.read(pipe, 1) == b""  # every holder of the other end is gone
    assert time.monotonic() - start < 500
    os.close(pipe)


def test_tables_align_and_leave_out_what_is_unknown():
    rows = [("a", 1, "x"), ("skipped", None), ("long", 100, "y"), ("b", 20)]
    assert text.columns(rows, "", right=[1]) == ["a       1  x", "long  100  y", "b      20"]


def test_escape_bytes_never_reach_the_terminal(capsys):
    hostile = "a\x1b[2J\r\x9b\u202e\udc80b"
    text.table([(hostile, hostile + "\n")])
    progress.say(f"{hostile}\n  second line")
    out, err = capsys.readouterr()
    assert (out.count("\n"), err.count("\n")) == (1, 2)
    assert (out + err).replace("\n", "").isprintable()


def test_steps_say_how_far_a_job_has_come(capsys):
    steps = progress.Steps(2)
    steps.begin("building a")
    steps.expect(1)
    steps.begin("building b")
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("kiln: [1/2, ")
    assert second.startswith("kiln: [2/3, ") and second.endswith(" s] building b")


def test_a_terminal_that_has_hung_up_stops_no_work(monkeypatch):
    window, terminal = os.openpty()
    os.close(window)
    with io.FileIO(terminal, "w") as raw:
        monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(raw, write_through=True))
        with pytest.raises(OSError, match="Input/output error"):
            sys.stderr.write("lost")
        progress.note("bringing the pinned release back")
