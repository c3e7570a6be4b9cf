"""Kubernetes, through kubectl. The Deployment does the stopping and starting."""

import json
import secrets
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from kiln.deploy.client import Client, Said
from kiln.deploy.nodes import pods
from kiln.deploy.nodes.base import Node
from kiln.deploy.observed import Difference, Observed, settings_differences
from kiln.deploy.render import Service, kubernetes, spec
from kiln.deploy.render.patch import merged
from kiln.deploy.render.yaml import literal
from kiln.deploy.waiting import ServerFailure, polling
from kiln.errors import KilnError, UsageError
from kiln.formats.schema import Json
from kiln.release.ledger.entries import now
from kiln.system import files

_SMALL = {"cpu": "10m", "memory": "32Mi"}


def _selector(labels: dict[str, str]) -> str:
    return "--selector=" + ",".join(map("=".join, labels.items()))


class Kubernetes(Node):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        site = service.site
        where = {"--context": site.host, "--namespace": site.namespace}
        self.client = Client(["kubectl", *(f"{flag}={value}" for flag, value in where.items() if value)])
        self._offline = False
        self._leaving: str | None = None

    def _get(self, *words: str) -> Json | None:
        said = self.client.must("get", *words, "--ignore-not-found", "--output=json", record=False)
        found: Json | None = self.client.document(said) if "{" in said.output else None
        return found

    def _apply(self, objects: list[Json], *options: str) -> None:
        with files.scratch() as folder:
            (folder / "all.json").write_text(
                json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
            )
            if not (said := self.client.call("apply", f"--filename={folder / 'all.json'}", *options)).ok:
                raise ServerFailure(self.client.failure("apply", said))

    def _pod(self) -> Json | None:
        found = (self._get("pods", _selector(kubernetes.pod_labels(self.service))) or {}).get("items", [])
        live = [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]
        # An evicted pod stays beside its successor.
        return max(
            live,
            key=lambda pod: (pod["status"].get("phase") != "Failed", pod["metadata"]["creationTimestamp"]),
            default=None,
        )

    def serving(self) -> Observed | None:
        deployment = self._get("deployment", self.service.name)
        if deployment is None:
            return None
        return pods.observed(
            self._pod() or pods.unborn(deployment), deployment, self._get("service", self.service.name)
        )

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
        pod: Json = deepcopy(kubernetes.objects(service)[0]["spec"]["template"]["spec"])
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

    def python_beside(self, args: list[str], seconds: float | None) -> Said:
        pod, name = self._small_pod(self.service, args), f"{self.service.name}-check-{secrets.token_hex(3)}"
        pod["volumes"] = [volume for volume in pod["volumes"] if volume["name"] == "model"]
        pod["containers"][0]["volumeMounts"] = [{"name": "model", "mountPath": spec.MODEL, "readOnly": True}]
        pod["containers"][0]["imagePullPolicy"] = "Never" if self._offline else "IfNotPresent"
        pod = merged(pod, {"restartPolicy": "Never", "affinity": self._beside(required=False)})
        labels = kubernetes.pod_labels(self.service, "kiln-check")
        self.client.must(
            "delete",
            "pods",
            "--wait=false",
            _selector(labels),
            "--field-selector=status.phase!=Running,status.phase!=Pending",
        )
        try:
            self._apply(
                [
                    {
                        "apiVersion": "v1",
                        "kind": "Pod",
                        "metadata": {"name": name, "labels": labels},
                        "spec": pod,
                    }
                ]
            )
            for _ in polling(kubernetes.PULL_SECONDS + seconds if seconds else float("inf")):
                made = self._get("pod", name)
                if made is None or made["status"].get("phase") in ("Succeeded", "Failed"):
                    return self.client.call("logs", name)
                pods.require_hope(made)
            raise ServerFailure(f"it did not finish; see `kubectl get events` for {name}")
        except ServerFailure as failure:
            raise KilnError(
                f"the pod that pulls the image and checks the weights failed: {failure}"
            ) from None
        finally:
            self.client.call("delete", "pod", name, "--wait=false", "--ignore-not-found")

    def _beside(self, *, required: bool) -> Json:
        term = {
            "labelSelector": {"matchLabels": kubernetes.pod_labels(self.service)},
            "topologyKey": "kubernetes.io/hostname",
        }
        if required:
            return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
        return {
            "podAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]
            }
        }

    def python_in(self, name: str, args: list[str], seconds: float | None) -> Said:
        return self.client.call(
            "exec",
            name,
            f"--container={pods.CONTAINER}",
            "--",
            "python3",
            *args,
            timeout=seconds,
            record=False,
        )

    def stage(self, old: Observed | None) -> None:
        objects = kubernetes.objects(self.service)
        self._apply(objects, "--dry-run=server")
        # Pod Security only warns of a Deployment, and then refuses its pod when the old one has gone.
        template = objects[0]["spec"]["template"]
        pod = {**template, "metadata": {**template["metadata"], "name": f"{self.service.name}-trial"}}
        try:
            self._apply([{"apiVersion": "v1", "kind": "Pod", **pod}], "--dry-run=server")
        except ServerFailure as failure:
            if "exceeded quota" not in str(failure):  # the old pod still counts against it
                raise

    def switch(self) -> None:
        self._roll(self.service)

    def _roll(self, service: Service) -> None:
        """Always to a new pod. `apply` alone would keep what somebody added with `kubectl edit`."""
        deployment, entrance = kubernetes.objects(service)
        self._leaving = (self._pod() or {}).get("metadata", {}).get("name")
        if self._get("deployment", service.name):
            stamp = {"kubectl.kubernetes.io/restartedAt": f"{now()[:-1]}.{secrets.randbelow(10**6):06}Z"}
            template = merged(deployment["spec"]["template"], {"metadata": {"annotations": stamp}})
            change = [{"op": "replace", "path": "/spec/template", "value": template}]
            said = self.client.call(
                "patch", "deployment", service.name, "--type=json", f"--patch={json.dumps(change)}"
            )
            if not said.ok:
                raise ServerFailure(self.client.failure("patch", said))
        self._apply([deployment, entrance])

    def starting(self, *, old: bool = False) -> Observed | None:
        deployment = self._get("deployment", self.service.name)
        if deployment is None:
            raise ServerFailure("its Deployment has been deleted")
        status = deployment.get("status", {})
        if status.get("observedGeneration") != deployment["metadata"]["generation"]:
            return None
        pod = self._pod()
        if pod is None or pod["metadata"]["name"] == self._leaving:
            for condition in status.get("conditions", ()):
                if (
                    condition["type"] == "ReplicaFailure"
                    and not old
                    and "exceeded quota" not in condition["message"]
                ):
                    raise ServerFailure(condition["message"])
            return None
        pods.require_hope(pod)
        state = pods.status_of(pod).get("state", {})
        has_begun = "running" in state or "terminated" in state or pods.status_of(pod).get("restartCount")
        return pods.observed(pod, deployment, self._get("service", self.service.name)) if has_begun else None

    def log(self) -> str:
        pod = self._pod()
        if pod is None or pod["metadata"]["name"] == self._leaving:
            return ""
        earlier = ["--previous"] if pods.status_of(pod).get("restartCount") else []
        said = self.client.call("logs", pod["metadata"]["name"], f"--container={pods.CONTAINER}", *earlier)
        return said.output if said.ok else ""

    def settle(self, previous: Service | None) -> None:
        """The kubelet collects every image that no container uses, so a sleeping one holds the previous."""
        if previous is None or previous.image.digest == self.service.image.digest:
            return
        pod = self._small_pod(
            replace(previous, site=self.service.site), ["-c", "import signal; signal.pause()"]
        )
        pod = merged({**pod, "volumes": []}, {"affinity": self._beside(required=True)})
        labels = kubernetes.pod_labels(self.service, "kiln-previous")
        wanted = {
            "replicas": 1,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        metadata = {"name": f"{self.service.name}-previous-image", "labels": labels}
        self._apply([{"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": wanted}])

    def bring_back(self, previous: Service | None) -> bool:
        if previous:
            self._roll(previous)
        return previous is not None
