"""The proxy in Kubernetes: the Deployment NAME-proxy, which the channel's Service selects.

It reaches the server through a second Service, NAME-server. While that one selects no pod, requests wait.
"""

import json

from kiln.deploy import questions, waiting
from kiln.deploy.kubectl import Kubectl
from kiln.deploy.observed import Difference, Observed
from kiln.deploy.proxy import config
from kiln.deploy.render import Service, kubernetes, spec
from kiln.errors import KilnError
from kiln.formats.schema import Json
from kiln.release import proxy_image
from kiln.release.oci.names import Reference, keep_tag
from kiln.release.oci.registry import Registry
from kiln.release.oci.upload import upload
from kiln.system.progress import note

_USER = 65532
_PORT = 8443
_START_SECONDS = 120
# These settings of the server's pod let the proxy run wherever the server may.
_PLACEMENT = ("imagePullSecrets", "nodeSelector", "tolerations", "priorityClassName")


class Proxy:
    def __init__(self, kubectl: Kubectl, service: Service) -> None:
        self._kubectl, self._service = kubectl, service
        self.name, self._inner = f"{service.name}-proxy", f"{service.name}-server"
        self._labels = kubernetes.pod_labels(service, "kiln-proxy")
        self._image: str | None = None

    @property
    def _is_wanted(self) -> bool:
        """Replicas stand in for each other. A patch that adds ports or containers has a way in of its own."""
        entrance = kubernetes.objects(self._service)[1]
        return (
            not self._service.site.no_proxy
            and kubernetes.replicas(self._service) == 1
            and [port.get("targetPort") for port in entrance["spec"]["ports"]] == ["http"]
            and entrance["spec"].get("selector") == kubernetes.pod_labels(self._service)
        )

    @property
    def is_in_front(self) -> bool:
        entrance = self._kubectl.get("service", self._service.name)
        return bool(entrance and entrance["spec"].get("selector") == self._labels)

    def fetch(self, *, offline: bool) -> None:
        """Put the image into the release's repository. Failing that, keep the one that runs."""
        if not self._is_wanted:
            return
        if not offline:
            try:
                image, repository = proxy_image.image(), self._service.image.repository
                registry = Registry(repository)
                if registry.manifest(image.digest) is None:
                    upload(image, image.manifests, registry, keep_tag(image.digest))
                self._image = str(Reference(repository, image.digest))
                return
            except KilnError as error:
                note(f"warning: cannot put the proxy's image into the registry: {error}")
        if found := self._kubectl.get("deployment", self.name):
            self._image = found["spec"]["template"]["spec"]["containers"][0]["image"]

    def entrance(self, plain: Json) -> Json:
        """The channel's Service, still leading to the proxy if it does now."""
        return {**plain, "spec": {**plain["spec"], "selector": self._labels}} if self.is_in_front else plain

    def hold(self) -> None:
        if self.is_in_front:
            self._select(self._inner, kubernetes.pod_labels(self._service, config.HELD))

    def release(self) -> None:
        if self._kubectl.get("service", self._inner):
            self._select(self._inner, kubernetes.pod_labels(self._service))

    def _select(self, name: str, labels: dict[str, str]) -> None:
        patch = json.dumps({"spec": {"selector": labels}})
        self._kubectl.must("patch", "service", name, f"--patch={patch}")

    def admit(self, seen: Observed, python: questions.Python) -> None:
        """If the cluster refuses the proxy or keeps it from the server, clients reach that directly."""
        self.release()
        if self._image is None:
            if self._is_wanted:
                note("warning: there is no proxy, so requests fail while no server is up")
            self.remove()
            return
        try:
            self._start(seen, python)
        except KilnError as error:
            self._kubectl.get("service", self._service.name)  # a link that has dropped is no refusal
            note(f"warning: there is no proxy, so requests fail while no server is up: {error}")
            self.remove()
            return
        self._select(self._service.name, self._labels)

    def _start(self, seen: Observed, python: questions.Python) -> None:
        ports = [{"name": "http", "port": spec.PORT, "targetPort": "http"}]
        inner = {"selector": kubernetes.pod_labels(self._service), "ports": ports}
        self._kubectl.apply([self._object("Service", self._inner, spec=inner)])
        address = (self._kubectl.get("service", self._inner) or {})["spec"]["clusterIP"]
        server = f"[{address}]:{spec.PORT}" if ":" in address else f"{address}:{spec.PORT}"
        files = config.Config(f":{_PORT}", seen.flags, self._service.load_seconds, server).files(python)
        secret = self._object("Secret", self.name, stringData=files)
        deployment = self._deployment(seen, config.fingerprint(str(self._image), files))
        # On the server's side, or kubectl would copy the TLS key into an annotation.
        self._kubectl.apply([secret, deployment], "--server-side", "--force-conflicts")
        for _ in waiting.polling(_START_SECONDS):
            if self._is_up():
                return
        raise KilnError(f"it did not reach the server in {_START_SECONDS} s; see `kubectl get events`")

    def _is_up(self) -> bool:
        found = self._kubectl.get("deployment", self.name) or {"metadata": {}}
        status = found.get("status", {})
        counts = [status.get(key) for key in ("replicas", "updatedReplicas", "readyReplicas")]
        return status.get("observedGeneration") == found["metadata"].get("generation") and counts == [1, 1, 1]

    def _object(self, kind: str, name: str, **rest: object) -> Json:
        return kubernetes.resource(kind, {"name": name, "labels": self._labels}, **rest)

    def _deployment(self, seen: Observed, mark: str) -> Json:
        listens: Json = {"tcpSocket": {"port": "http"}}
        scheme = "HTTPS" if seen.flags.get("ssl-certfile") else "HTTP"
        reaches: Json = {"httpGet": {"path": "/health", "port": "http", "scheme": scheme}}
        container = {
            "name": "caddy",
            "image": self._image,
            "ports": [{"name": "http", "containerPort": _PORT}],
            "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
            "volumeMounts": [
                {"name": "state", "mountPath": proxy_image.STATE, "readOnly": True},
                {"name": "tmp", "mountPath": "/tmp"},
            ],
            # It takes the address only once it has reached a server, and then keeps it while none is up.
            "startupProbe": {
                **(listens if seen.flags.number("ssl-cert-reqs", 0) == 2 else reaches),
                "periodSeconds": 1,
                "failureThreshold": self._service.load_seconds,
            },
            "readinessProbe": listens,
            "securityContext": kubernetes.CONFINED,
        }
        server = kubernetes.pod_spec(self._service)
        user = {} if self._service.site.any_user else dict.fromkeys(("runAsUser", "runAsGroup"), _USER)
        pod = {
            **{key: server[key] for key in _PLACEMENT if key in server},
            "containers": [container],
            "volumes": [
                {"name": "state", "secret": {"secretName": self.name}},
                {"name": "tmp", "emptyDir": {}},
            ],
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}, **user},
            "terminationGracePeriodSeconds": self._service.stop_seconds,
            "automountServiceAccountToken": False,
        }
        metadata = {"labels": self._labels, "annotations": {spec.PROXY_LABEL: mark}}
        return kubernetes.one_pod(self.name, metadata, pod)

    def remove(self) -> None:
        if self._kubectl.get("service", self._inner):
            if self.is_in_front:
                self._select(self._service.name, kubernetes.pod_labels(self._service))
            # kiln may lack the right to Secrets, and has then made none.
            self._kubectl.call("delete", "secret", self.name, "--ignore-not-found")
            names = (f"deployment/{self.name}", f"service/{self._inner}")
            self._kubectl.must("delete", *names, "--ignore-not-found", "--wait=false")

    def differences(self) -> list[Difference]:
        if not self.is_in_front:
            return []
        inner, wanted = self._kubectl.get("service", self._inner), "one that sends requests to the server"
        if not (inner and self._is_up()):
            return [Difference("proxy", wanted, f"{self.name} is not ready")]
        if inner["spec"]["selector"] != kubernetes.pod_labels(self._service):
            return [
                Difference("proxy", wanted, f"{self.name} holds requests for a deploy that has not finished")
            ]
        return []
