"""A site in a folder: a ledger, releases in a real registry, and llama.cpp serving the pinned one."""

import http.client
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import kiln as package
from tests.host.support.registry import free_port
from tests.support import oci
from tests.support.commands import kiln

HERE = Path(__file__).parent
# This token is the word " the". Random prompts would otherwise draw halves of UTF-8 characters,
# which llama.cpp drops, and then no two runs do the same work.
ONE_WORD = {"260": 100}
QUESTIONS = [
    {"question": "Repeat this number: 42.", "answer": "#### 42"},
    {"question": "What is 2 + 2?", "answer": "2 + 2 = 4\n#### 4"},
]
CALLS = [
    {
        "model": "recorded",
        "messages": [{"role": "user", "content": "The vault code is zebra-quartz."}],
        "max_tokens": 4,
    },
    {
        "url": "/v1/chat/completions",
        "headers": {"Authorization": "Bearer sk-recorded-key"},
        "body": {
            "messages": [{"role": "user", "content": "Say zebra-quartz."}],
            "max_tokens": 4,
            "stream": True,
        },
    },
]


def json_lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


class Site:
    def __init__(self, folder, registry, llama_server, model, bench):
        self.folder, self.repository, self.port = folder, f"{registry.host}/vllm", free_port()
        self.ledger = folder / "releases.jsonl"
        self.pushed = vars(registry).setdefault("pushed", {})  # a module's tests share its registry
        self.recorded = {}  # what every release's record says
        self.environment = {
            "PYTHONPATH": str(Path(package.__file__).parents[1]),
            "KILN_LEDGER": str(self.ledger),
        }
        (folder / "releases").mkdir(parents=True)
        for name in ("server.sh", "chat.jinja"):
            shutil.copy(HERE / name, folder)
        settings = {"LLAMA_SERVER": llama_server, "MODEL": model / "model.gguf", "PORT": self.port}
        (folder / "settings").write_text("".join(f"{k}={shlex.quote(str(v))}\n" for k, v in settings.items()))
        (folder / "questions.jsonl").write_text(json_lines(QUESTIONS))
        (folder / "calls.jsonl").write_text(json_lines(CALLS))
        self.plan = {
            "server": {
                "runtime": "commands",
                "url": f"http://127.0.0.1:{self.port}",
                **{name: f"sh server.sh {name}" for name in ("start", "stop", "identify")},
                "logs": "cat server.log",
                "vllm": False,
                "bench": [str(word) for word in bench],
                "tokenizer": str(model),
                "start_timeout_s": 120,
                "work_timeout_s": 300,
            },
            "startup": {"expect": ["server is listening"], "extra_body": {"max_tokens": 48}},
            "fixed-work": {
                "extra_time_s": 0,
                "first_token_requests": 2,
                "steps": [],
                "requests_per_stream": 1,
                "input_tokens": 2,
                "output_tokens": 3,
                "temperature": 0,
                "extra_body": {"logit_bias": ONE_WORD},
            },
            "accuracy": {"questions": "questions.jsonl", "max_tokens": 6, "streams": 1},
            "long-context": {"input_tokens": 16, "output_tokens": 2},
        }

    def release(self, name, flags="", quirk="", **recorded):
        """Push a release, and return its REPO@DIGEST."""
        layout = oci.make_layout(self.folder / "layouts" / name, name, **self.recorded | recorded)
        (self.folder / "releases" / oci.digest(layout)).write_text(
            f"FLAGS={shlex.quote(flags)}\nQUIRK={quirk}\n"
        )
        key = oci.digest(layout), json.dumps(oci.record(layout))
        if key not in self.pushed:
            self.pushed[key] = kiln("push", layout, self.repository).last_line
        return self.pushed[key]

    def deploy(self, image):
        self.script("stop")
        self.script("start", KILN_DIGEST=digest(image), KILN_SERVE_ARGS="")
        wait_for(lambda: self.serving() == digest(image))

    def pin(self, image, gates=None):
        kiln("pin", "prod", image, "--model=small", "--ledger", self.ledger)
        if gates:
            kiln("policy", "prod", "--gates", gates, "--ledger", self.ledger)
            if "accuracy" not in gates:  # a plan that names questions gets that gate
                self.plan.pop("accuracy", None)
        self.deploy(image)

    def script(self, action, **env):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(
            ["sh", "server.sh", action], cwd=self.folder, env=os.environ | env, check=True, **quiet
        )

    def serving(self):
        """The digest that the server itself reports, once it has loaded."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request("GET", "/v1/models")
            response = connection.getresponse()
            return json.load(response)["data"][0]["tags"][0] if response.status == 200 else None
        except OSError:
            return None
        finally:
            connection.close()

    def starts(self):
        return (self.folder / "starts").read_text().split()

    def launch(self, *words):
        """kiln in a process of its own, as the gates fork and catch signals."""
        command = [sys.executable, "-m", "kiln", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            command,
            env=os.environ | self.environment,
            start_new_session=True,
            # A shell makes its background jobs ignore Ctrl-C, and these tests may be one.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **pipes,
        )

    def begin_gate(self, image, *words):
        plan = self.folder / "plan.toml"
        plan.write_text("".join(f"{key} = {toml(value)}\n" for key, value in self.plan.items()))
        return self.launch("gate", "prod", *filter(None, [image]), "--plan", plan, "--json", *words)

    def gate(self, image, *words):
        """Its exit status, its JSON if it came to a verdict, and its messages."""
        process = self.begin_gate(image, *words)
        out, err = process.communicate(timeout=900)
        assert "Traceback" not in err, err
        return process.returncode, json.loads(out or "null"), err


def digest(image):
    return image.partition("@")[2]
