"""A Kubernetes Deployment and its Service."""

from kiln.deploy.render import spec
from kiln.deploy.render.patch import merged
from kiln.deploy.render.spec import Service
from kiln.deploy.render.yaml import dump, literal
from kiln.errors import UsageError
from kiln.formats.schema import Json
from kiln.formats.secrets import API_KEY

_USER = 1000
_PROBE_SECONDS = 10
PULL_SECONDS = 1800


def _volume(source: str | None) -> Json:
    if source is None:
        return {"emptyDir": {}}
    if source.startswith("/"):
        return {"hostPath": {"path": source, "type": "Directory"}}
    return {"persistentVolumeClaim": {"claimName": source}}


def _probe(service: Service, seconds: int) -> Json:
    """A probe that gives up after failing for so long."""
    get = {"path": "/health", "port": "http", **({"scheme": "HTTPS"} if service.tls else {})}
    return {
        # The kubelet has no certificate to show.
        **({"tcpSocket": {"port": "http"}} if service.demands_certificate else {"httpGet": get}),
        "periodSeconds": _PROBE_SECONDS,
        "timeoutSeconds": _PROBE_SECONDS,
        "failureThreshold": seconds // _PROBE_SECONDS,
    }


def _container(service: Service) -> Json:
    key = {"secretKeyRef": {"name": service.name, "key": API_KEY, "optional": True}}
    requests = {name: amount for name in ("cpu", "memory") if (amount := getattr(service.site, name))}
    container: Json = {
        "name": "vllm",
        "image": service.image_name,
        "args": [literal(word) for word in service.arguments],
        "env": [
            {"name": API_KEY, "valueFrom": key},
            *({"name": name, "value": literal(value)} for name, value in service.launch.env.items()),
        ],
        "ports": [{"name": "http", "containerPort": service.container_port}],
        "resources": {
            "limits": {"nvidia.com/gpu": service.gpus},
            **({"requests": requests} if requests else {}),
        },
        "volumeMounts": [
            {"name": "model", "mountPath": spec.MODEL, "readOnly": True},
            {"name": "cache", "mountPath": spec.CACHE},
            {"name": "shm", "mountPath": "/dev/shm"},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
        "startupProbe": _probe(service, service.load_seconds),
        "readinessProbe": _probe(service, 30),
        # A restart costs a whole load, so a busy server gets the benefit of the doubt.
        "livenessProbe": _probe(service, 180),
    }
    if service.confined:
        container["securityContext"] = {
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }
    return container


def _pod(service: Service, pull_secret: str | None) -> Json:
    model = _volume(service.model_volume)
    if claim := model.get("persistentVolumeClaim"):
        claim["readOnly"] = True  # or fsGroup would change the owner of every weight file
    pod: Json = {
        "containers": [_container(service)],
        "volumes": [
            {"name": "model", **model},
            {"name": "cache", **_volume(service.cache)},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{service.shared_memory_gib}Gi"}},
            {"name": "tmp", "emptyDir": {}},
        ],
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        "terminationGracePeriodSeconds": service.stop_seconds,
        "automountServiceAccountToken": False,
        # A Service called vllm would otherwise set VLLM_PORT to a URL, which stops vLLM.
        "enableServiceLinks": False,
    }
    site = service.site
    if secret := pull_secret or site.pull_secret:
        pod["imagePullSecrets"] = [{"name": secret}]
    if site.runtime_class:
        pod["runtimeClassName"] = site.runtime_class
    if site.node_selector:
        pod["nodeSelector"] = site.node_selector
    if service.confined:
        pod["securityContext"] = {
            "runAsNonRoot": True,
            # OpenShift gives each namespace its own range of ids, and refuses any other.
            **({} if site.any_user else dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _USER)),
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        }
    return pod


def pod_labels(service: Service, role: str = "vllm") -> dict[str, str]:
    return {"app.kubernetes.io/name": role, "app.kubernetes.io/instance": service.name}


def objects(service: Service, pull_secret: str | None = None) -> list[Json]:
    """The Deployment and the Service."""
    selector, namespace, patch = pod_labels(service), service.site.namespace, service.site.patch or {}
    metadata = {"name": service.name, **({"namespace": namespace} if namespace else {}), "labels": selector}
    # On the pod too, where a change restarts it: new weights under the same path need that.
    weights = {
        key: value for key, value in service.labels.items() if key in ("kiln.model-revision", "kiln.weights")
    }
    deployment: Json = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {**metadata, "annotations": service.all_labels},
        "spec": {
            "replicas": 1,
            # A rolling update would wait for ever for the GPUs that the old pod holds.
            "strategy": {"type": "Recreate"},
            "progressDeadlineSeconds": service.stop_seconds + PULL_SECONDS + service.load_seconds,
            "selector": {"matchLabels": selector},
            "template": {
                "metadata": {"labels": selector, "annotations": weights},
                "spec": _pod(service, pull_secret),
            },
        },
    }
    ports = [{"name": "http", "port": service.port, "targetPort": "http"}]
    entrance: Json = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata,
        "spec": {"selector": selector, "ports": ports},
    }
    deployment, entrance = (merged(item, patch.get(item["kind"], {})) for item in (deployment, entrance))
    _require_lists(deployment, "spec.template.spec.containers", "spec.template.spec.volumes")
    _require_lists(entrance, "spec.ports")
    return [deployment, entrance]


def _require_lists(document: Json, *paths: str) -> None:
    """The API server judges the rest of a patch, but kiln itself reads these."""
    for path in paths:
        found: object = document
        for key in path.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        if not (isinstance(found, list) and all(isinstance(item, dict) and "name" in item for item in found)):
            raise UsageError(f"--patch must leave {path} a list of objects that each have a name")


def kubernetes_manifest(service: Service, pull_secret: str | None = None) -> str:
    return dump(*objects(service, pull_secret))
