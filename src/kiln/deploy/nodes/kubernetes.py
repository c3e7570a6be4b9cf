"""Kubernetes, through kubectl. The Deployment does the stopping and starting."""

import base64
import json
import secrets
import shlex
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from kiln.deploy import questions
from kiln.deploy.client import QUERY_SECONDS
from kiln.deploy.kubectl import Kubectl
from kiln.deploy.lock import Store
from kiln.deploy.nodes import gitops, lock_stores, pods
from kiln.deploy.nodes.base import Node
from kiln.deploy.observed import Difference, Observed, settings_differences
from kiln.deploy.proxy import cluster
from kiln.deploy.render import Service, kubernetes, spec
from kiln.deploy.render.patch import merged
from kiln.deploy.render.yaml import literal
from kiln.deploy.waiting import ServerFailure, polling
from kiln.errors import KilnError, UsageError
from kiln.formats.schema import Json
from kiln.system.programs import Finished
from kiln.system.progress import note

_LOG_SECONDS = 3
_SMALL = {"cpu": "10m", "memory": "32Mi"}
_PRIORITY_CLASS: Json = {
    "apiVersion": "scheduling.k8s.io/v1",
    "kind": "PriorityClass",
    "metadata": {"name": "kiln-serving"},
    "value": 1_000_000,
    "description": "Keeps other pods from taking a model server's GPUs while its release is switched.",
}


def _selector(labels: dict[str, str]) -> str:
    return "--selector=" + ",".join(map("=".join, labels.items()))


class Kubernetes(Node):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self.client: Kubectl = Kubectl(service.site)
        self._proxy = cluster.Proxy(self.client, service)
        self._labels, self._offline = kubernetes.pod_labels(service), False
        self._before: Json | None = None  # the Deployment as the switch found it
        self._returning: int | None = None  # how many replicas are being brought back
        self._offered: dict[str, str] | None = None  # what the Secrets hold; None if kiln may not look
        self.source_of_values = f"in the Secret {service.name}"

    @property
    def replicas(self) -> int:
        return self._returning or kubernetes.replicas(self.service)

    def lock_store(self) -> Store:
        return lock_stores.Lease(self.client, self.service.name)

    def _deployment(self) -> Json | None:
        return self.client.get("deployment", self.service.name)

    def _replace(self, parts: Json) -> None:
        """Set these paths of the Deployment in one step. `apply` would keep what `kubectl edit` has added."""
        change = [{"op": "add", "path": path, "value": value} for path, value in parts.items()]
        self.client.must(
            "patch", "deployment", self.service.name, "--type=json", f"--patch={json.dumps(change)}"
        )

    def _pods(self, *, leaving: bool = False) -> list[Json]:
        """Oldest first. An evicted pod stays beside its successor, and is left out."""
        found = (self.client.get("pods", _selector(self._labels)) or {}).get("items", [])
        live = [pod for pod in found if leaving or "deletionTimestamp" not in pod["metadata"]]
        live = [pod for pod in live if pod["status"].get("phase") not in ("Failed", "Succeeded")]
        return sorted(live, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def _observed(self, found: list[Json], deployment: Json) -> list[Observed]:
        entrance = self.client.get("service", self.service.name) if found else None
        return [pods.observed(pod, deployment, entrance) for pod in found]

    def serving(self) -> Observed | None:
        if (deployment := self._deployment()) is None:
            return None
        return self._observed(self._pods()[-1:] or [pods.unborn(deployment)], deployment)[0]

    def servers(self) -> list[Observed]:
        deployment = self._deployment()
        return self._observed(list(filter(pods.has_begun, self._pods())), deployment) if deployment else []

    def _secret_references(self) -> list[tuple[str, str | None, str]]:
        return pods.secret_references(kubernetes.pod_spec(self.service))

    def offered_values(self) -> dict[str, str]:
        found: dict[str, str] = {}
        references = self._secret_references()
        try:
            stored = {
                name: (self.client.get("secret", name) or {}).get("data", {})
                for name in {each[0] for each in references}
            }
        except KilnError as error:
            if "(Forbidden)" not in str(error):
                raise
            note(f"warning: kiln may not read the Secret, and so cannot see a new key: {error}")
            return self.held_values(self.serving())
        for secret, key, variable in references:
            if key is None:
                found |= {variable + name: value for name, value in stored[secret].items()}
            elif key in stored[secret]:
                found[variable] = stored[secret][key]
        self._offered = {
            name: base64.b64decode(data).decode(errors="replace") for name, data in found.items()
        }
        return self._offered

    def held_values(self, seen: Observed | None) -> dict[str, str]:
        names = {*(self._offered or ()), *(variable for _, key, variable in self._secret_references() if key)}
        for server in self.servers():  # the oldest, since a rollout of new values may have been cut short
            with suppress(KilnError):
                return questions.variables(partial(self.python_in, server.name), sorted(names))
        return {}

    def how_to_set(self, name: str) -> str:
        command = shlex.join([*self.client.command, "create", "secret", "generic", self.service.name])
        return f'Put {name} in its Secret, as with `{command} --from-literal={name}="${name}"`'

    def faults(self, seen: Observed) -> list[Difference]:
        return self._proxy.differences()

    def proxy_of(self, seen: Observed) -> str | None:
        return self._proxy.name if self._proxy.is_in_front else None

    def fetch_proxy(self, *, offline: bool, is_urgent: bool) -> None:
        self._proxy.fetch(offline=offline or is_urgent)

    def hold(self) -> None:
        self._proxy.hold()

    def admit(self, seen: Observed) -> None:
        self._proxy.admit(seen, partial(self.python_in, seen.name))

    def call_off(self) -> None:
        self._proxy.release()

    def require_room(self, replace: str | None) -> None:
        if replace not in (None, self.service.name):
            raise UsageError(f"under Kubernetes --replace can name only the Deployment {self.service.name}")

    def differences(self, service: Service, seen: Observed) -> list[Difference]:
        # The kubelet reports the digest that it first pulled these bytes by, so the pod's own name counts.
        digest = seen.image.rpartition("@")[2]
        found = [] if digest == service.image.digest else [Difference("digest", service.image.digest, digest)]
        deployment, entrance = kubernetes.objects(service)
        wanted = pods.observed(pods.unborn(deployment), deployment, entrance)  # with the site's patch
        if wanted.entrypoint != seen.entrypoint:
            found.append(
                Difference("flags", *(f"the command {list(each.entrypoint)}" for each in (wanted, seen)))
            )
        fields = {
            "flags": "args",
            "model volume": "model_volume",
            "cache volume": "cache_volume",
            "address": "address",
        }
        same = {what for what, name in fields.items() if getattr(wanted, name) == getattr(seen, name)}
        return found + [
            each for each in settings_differences(service, seen, wanted.env) if each.what not in same
        ]

    def fetch(self, *, offline: bool, bundle: Path | None, config: str | None) -> None:
        """The pod that looks at the weights pulls the image too."""
        if bundle:
            raise KilnError(
                "Kubernetes pulls from a registry; put the bundle into one with `kiln import`, and pin that"
            )
        self._offline = offline

    def _small_pod(self, service: Service, args: list[str]) -> Json:
        """The server's own pod, less its GPUs and probes, running Python."""
        pod = kubernetes.pod_spec(service)
        kept = {
            key: value
            for key, value in pods.server(pod).items()
            if key in ("name", "image", "securityContext")
        }
        # With no GPU of its own, NVIDIA's runtime would otherwise show it all of them.
        env = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
        run = {"command": ["python3"], "args": [literal(word) for word in args], "env": env}
        resources = {"requests": _SMALL}
        return {
            **pod,
            "containers": [{**kept, **run, "resources": resources}],
            "initContainers": [],
            "terminationGracePeriodSeconds": 0,
        }

    def python_beside(self, args: list[str], seconds: float | None) -> Finished:
        pod, name = self._small_pod(self.service, args), f"{self.service.name}-check-{secrets.token_hex(3)}"
        pod["volumes"] = [volume for volume in pod["volumes"] if volume["name"] == "model"]
        pod["containers"][0]["volumeMounts"] = [{"name": "model", "mountPath": spec.MODEL, "readOnly": True}]
        pod["containers"][0]["imagePullPolicy"] = "Never" if self._offline else "IfNotPresent"
        preferred = [{"weight": 100, "podAffinityTerm": self._beside()}]
        affinity = {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
        pod = merged(pod, {"restartPolicy": "Never", "affinity": affinity})
        labels = kubernetes.pod_labels(self.service, "kiln-check")
        finished = "--field-selector=status.phase!=Running,status.phase!=Pending"
        self.client.must("delete", "pods", "--wait=false", _selector(labels), finished)
        try:
            self.client.apply([kubernetes.resource("Pod", {"name": name, "labels": labels}, spec=pod)])
            for _ in polling(kubernetes.PULL_SECONDS + seconds if seconds else float("inf")):
                made = self.client.get("pod", name)
                if made is None or made["status"].get("phase") in ("Succeeded", "Failed"):
                    return self.client.call("logs", name)
                pods.require_hope(made)
            raise ServerFailure(f"it did not finish; see `kubectl get events` for {name}")
        except (KilnError, ServerFailure) as failure:
            raise KilnError(
                f"the pod that pulls the image and checks the weights failed: {failure}"
            ) from None
        finally:
            self.client.call("delete", "pod", name, "--wait=false", "--ignore-not-found")

    def _beside(self) -> Json:
        """The term of an affinity for the server's node."""
        return {"labelSelector": {"matchLabels": self._labels}, "topologyKey": "kubernetes.io/hostname"}

    def python_in(self, name: str, args: list[str], seconds: float | None) -> Finished:
        words = ["exec", name, f"--container={pods.CONTAINER}", "--", "python3", *args]
        return self.client.call(*words, timeout=seconds, record=False)

    def stage(self, old: Observed | None) -> None:
        self.service = replace(self.service, priority_class=self._priority_class())
        objects = kubernetes.objects(self.service)
        self.client.apply(objects, "--dry-run=server")
        # Pod Security only warns of a Deployment, and then refuses its pod when the old one has gone.
        template = objects[0]["spec"]["template"]
        metadata = {**template["metadata"], "name": f"{self.service.name}-trial"}
        try:
            self.client.apply(
                [kubernetes.resource("Pod", metadata, spec=template["spec"])], "--dry-run=server"
            )
        except KilnError as failure:
            if "exceeded quota" not in str(failure):  # the old pod still counts against it
                raise
        held = self.values if self._offered is None else self._offered
        if lost := {name: value for name, value in self.values.items() if value and not held.get(name)}:
            secret = kubernetes.resource("Secret", {"name": self.service.name}, stringData=lost)
            # On the server's side, or kubectl would copy the values into an annotation.
            self.client.apply([secret], "--server-side", "--force-conflicts")

    def _priority_class(self) -> str | None:
        """The site's own, or else kiln's. Freed GPUs go to the waiting pod of the highest priority."""
        if named := kubernetes.pod_spec(self.service).get("priorityClassName"):
            return str(named)
        name: str = _PRIORITY_CLASS["metadata"]["name"]
        said = self.client.feed(json.dumps(_PRIORITY_CLASS), "create", "--filename=-")
        if said.ok or "(AlreadyExists)" in said.output:
            return name
        note(
            "warning: another pod could take the GPUs during the switch. kiln may not create a "
            "PriorityClass, so ask for one, and name it with `kiln site CHANNEL --priority-class NAME`"
        )
        return None

    def switch(self) -> None:
        if self._before is None and (found := self._deployment()):
            gitops.pause(self.client, found)
            self._before = self._deployment()
        self._roll(self.service)

    def _roll(self, service: Service) -> None:
        """Always to new pods."""
        deployment, entrance = kubernetes.objects(service)
        if self.client.get("deployment", service.name):
            wanted = {**deployment["spec"], "template": pods.stamped(deployment["spec"]["template"])}
            self._replace({"/spec": wanted})
        self.client.apply([deployment, self._proxy.entrance(entrance)])

    def _arrivals(self, deployment: Json) -> list[Json]:
        return [pod for pod in self._pods() if pods.is_from(pod, deployment["spec"]["template"])]

    def starting(self, *, old: bool = False) -> list[Observed]:
        deployment = self._deployment()
        if deployment is None:
            raise ServerFailure("its Deployment has been deleted")
        status = deployment.get("status", {})
        if status.get("observedGeneration") != deployment["metadata"]["generation"]:
            return []
        for condition in () if old else status.get("conditions", ()):
            if condition["type"] == "ReplicaFailure" and "exceeded quota" not in condition["message"]:
                raise ServerFailure(condition["message"])
        arrivals = self._arrivals(deployment)
        for pod in arrivals:
            pods.require_hope(pod)
        return self._observed(list(filter(pods.has_begun, arrivals)), deployment)

    def log(self) -> str:
        deployment = self._deployment()
        arrivals = self._arrivals(deployment) if deployment else []
        if not arrivals:
            return ""
        failed = max(reversed(arrivals), key=lambda pod: pods.status_of(pod).get("restartCount", 0))
        command = ["logs", failed["metadata"]["name"], f"--container={pods.CONTAINER}"]
        # Either log may hold the crash. Between two restarts the kubelet may have neither.
        for _ in polling(_LOG_SECONDS if pods.has_begun(failed) else 0):
            both = [self.client.call(*command, *which, record=False) for which in ([], ["--previous"])]
            logs = [
                said.output for said in both if said.ok and not said.output.startswith("unable to retrieve")
            ]
            if any(logs):
                return max(logs, key=len)
        return ""

    def log_words(self, options: list[str]) -> list[str] | None:
        if not (count := len(self._pods(leaving=True))):
            return None
        # With a selector, kubectl would print only the last ten lines.
        which = [_selector(self._labels), f"--container={pods.CONTAINER}", "--tail=-1"]
        # Or one replica that has no such log would keep the others' from being printed.
        several = ["--prefix", "--ignore-errors", f"--max-log-requests={count}"] if count > 1 else []
        return ["logs", *which, *several, *options]

    def halt(self) -> None:
        if deployment := self._deployment():
            gitops.pause(self.client, deployment)
        self._replace({"/spec/replicas": 0})
        self._proxy.remove()
        for _ in polling(self.service.stop_seconds + QUERY_SECONDS):
            if not self._pods(leaving=True):
                return
        raise KilnError(f"the pods of {self.service.name} have been told to stop, and are still there")

    def maintain(self) -> None:
        self._replace({"/spec/replicas": self.replicas})

    def settle(self, previous: Service | None) -> None:
        """The kubelet collects every image that no container uses, so a sleeping one holds the previous."""
        if previous is None or previous.image.digest == self.service.image.digest:
            return
        pod = self._small_pod(
            replace(previous, site=self.service.site), ["-c", "import signal; signal.pause()"]
        )
        affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [self._beside()]}}
        pod = merged({**pod, "volumes": []}, {"affinity": affinity})
        metadata = {"labels": kubernetes.pod_labels(self.service, "kiln-previous")}
        self.client.apply([kubernetes.one_pod(f"{self.service.name}-previous-image", metadata, pod)])

    def bring_back(self, previous: Service | None) -> bool:
        before = self._before
        marks = before["metadata"].get("annotations", {}) if before else {}
        is_the_one = previous is None or marks.get(spec.SETTINGS_LABEL) == previous.fingerprint
        if before and before["spec"]["replicas"] and is_the_one:
            # The very same template, so that the replicas that have not been replaced yet stay as they are.
            self._replace({"/spec": before["spec"], "/metadata/annotations": marks})
            self._returning = before["spec"]["replicas"]
            if previous:
                self.client.apply([self._proxy.entrance(kubernetes.objects(previous)[1])])
        elif previous:
            self._roll(
                replace(previous, absent=self.service.absent, priority_class=self.service.priority_class)
            )
            self._returning = kubernetes.replicas(previous)
        elif self._deployment():  # it may be answering, and with no key
            self._replace({"/spec/replicas": 0})
        return self._returning is not None
