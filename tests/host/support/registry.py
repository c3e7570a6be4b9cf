"""A real registry (Debian's docker-registry) on loopback."""

import base64
import json
import resource
import shutil
import socket
import subprocess
import time

USER, PASSWORD = "operator", "pass word$1"
# The registry reads only bcrypt, which Python's standard library cannot make.
_PASSWORD_HASH = "$2b$04$C3BU5GdxTq5icCFHHquIw.Eezh20AQvP0COCs.xxiZszAp1YNZPXK"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process, log, seconds=90):
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    process.kill()
    raise AssertionError(f"{process.args[0]} did not start:\n{log.read_text()[-3000:]}")


def make_certificate(folder):
    """A self-signed certificate for 127.0.0.1, and its key."""
    certificate, key = folder / "tls.crt", folder / "tls.key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=kiln-test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    return certificate, key


class Registry:
    """With `secure`, it demands TLS and a password, and `environment` holds a client's settings for both."""

    def __init__(self, folder, secure=False):
        self.folder = folder
        self.port = free_port()
        self.host = f"127.0.0.1:{self.port}"
        self.environment = {"DOCKER_CONFIG": str(folder / "docker")}
        self._storage = folder / "storage"
        (folder / "docker").mkdir(parents=True)
        self._config = {
            "version": 0.1,
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(self._storage)}, "delete": {"enabled": True}},
            "http": {"addr": self.host},
        }
        logins = {}
        if secure:
            certificate, key = make_certificate(folder)
            (folder / "htpasswd").write_text(f"{USER}:{_PASSWORD_HASH}\n")
            self._config["http"]["tls"] = {"certificate": str(certificate), "key": str(key)}
            self._config["auth"] = {"htpasswd": {"realm": "kiln", "path": str(folder / "htpasswd")}}
            self.environment["SSL_CERT_FILE"] = str(certificate)
            logins[self.host] = {"auth": base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()}
        (folder / "docker/config.json").write_text(json.dumps({"auths": logins}))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._storage, ignore_errors=True)

    def start(self, read_only=False, largest_file=None):
        self._config["storage"]["maintenance"] = {"readonly": {"enabled": read_only}}
        (self.folder / "config.yml").write_text(json.dumps(self._config))
        log = self.folder / "log"
        with log.open("w") as file:
            command = ["docker-registry", "serve", self.folder / "config.yml"]
            self._process = subprocess.Popen(command, stdout=file, stderr=file)
        if largest_file:
            resource.prlimit(self._process.pid, resource.RLIMIT_FSIZE, (largest_file, largest_file))
        wait_for_port(self.port, self._process, log)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def restart(self, **how):
        self.stop()
        self.start(**how)

    def collect_garbage(self):
        """Delete every manifest that has no tag, and every blob that no manifest needs."""
        self.stop()
        command = ["docker-registry", "garbage-collect", "--delete-untagged", self.folder / "config.yml"]
        subprocess.run(command, check=True, capture_output=True)
        self.start()

    def blob(self, digest):
        """The file that holds a blob or a manifest."""
        hexadecimal = digest.removeprefix("sha256:")
        return self._storage / "docker/registry/v2/blobs/sha256" / hexadecimal[:2] / hexadecimal / "data"

    def untag(self, name, tag):
        shutil.rmtree(self._storage / "docker/registry/v2/repositories" / name / "_manifests/tags" / tag)
