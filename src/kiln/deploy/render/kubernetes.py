"""A Kubernetes Deployment and its Service."""

from kiln.deploy.render import spec
from kiln.deploy.render.patch import merged
from kiln.deploy.render.spec import Service
from kiln.deploy.render.yaml import literal
from kiln.errors import UsageError
from kiln.formats.schema import Json
from kiln.formats.secrets import API_KEY

_USER = 1000
_PROBE_SECONDS = 10
_RANK_GIB = 8
PULL_SECONDS = 1800
CONFINED = {
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
}


def _volume(source: str | None) -> Json:
    if source is None:
        return {"emptyDir": {}}
    if source.startswith("/"):
        return {"hostPath": {"path": source, "type": "Directory"}}
    return {"persistentVolumeClaim": {"claimName": source}}


def _probe(service: Service, seconds: int, *, period: int = _PROBE_SECONDS, token: bool = True) -> Json:
    """A probe that gives up after failing for so long."""
    get = {"path": "/health", "port": "http", **({"scheme": "HTTPS"} if service.tls else {})}
    ask = {"exec": {"command": list(map(literal, service.health_check))}} if token else {"httpGet": get}
    return {
        # The kubelet has no certificate to show.
        **({"tcpSocket": {"port": "http"}} if service.demands_certificate else ask),
        "periodSeconds": period,
        "timeoutSeconds": 30 if token else period,
        "failureThreshold": seconds // period,
    }


def _secret(service: Service, name: str) -> Json:
    is_optional = not service.demands_key if name == API_KEY else name in service.absent
    return {
        "name": name,
        "valueFrom": {"secretKeyRef": {"name": service.name, "key": name, "optional": is_optional}},
    }


def _container(service: Service) -> Json:
    # A pod that requests nothing is the first to be evicted, and the last to get a core. vLLM keeps one core
    # busy for each rank, one for the engine and one for the API.
    requests = {
        "cpu": service.site.cpu or str(service.gpus + 2),
        "memory": service.site.memory or f"{service.shared_memory_gib + _RANK_GIB * service.gpus}Gi",
    }
    container: Json = {
        "name": "vllm",
        "image": service.image_name,
        "args": [literal(word) for word in service.arguments],
        "env": [
            *(_secret(service, name) for name in service.secret_names),
            *({"name": name, "value": literal(value)} for name, value in service.env.items()),
        ],
        "ports": [{"name": "http", "containerPort": service.container_port}],
        "resources": {
            "limits": {"nvidia.com/gpu": service.gpus},
            "requests": requests,
        },
        "volumeMounts": [
            {"name": "model", "mountPath": spec.MODEL, "readOnly": True},
            {"name": "cache", "mountPath": spec.CACHE},
            {"name": "shm", "mountPath": "/dev/shm"},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
        "startupProbe": _probe(service, service.load_seconds),
        "readinessProbe": _probe(service, 30, token=False),
        # A restart costs a whole load, so a busy server gets the benefit of the doubt.
        "livenessProbe": _probe(service, 180, period=30),
    }
    if service.confined:
        container["securityContext"] = CONFINED
    return container


def _pod(service: Service) -> Json:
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
    if site.pull_secret:
        pod["imagePullSecrets"] = [{"name": site.pull_secret}]
    if site.runtime_class:
        pod["runtimeClassName"] = site.runtime_class
    if service.priority_class:
        pod["priorityClassName"] = service.priority_class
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


def resource(kind: str, metadata: Json, **rest: object) -> Json:
    return {
        "apiVersion": "apps/v1" if kind == "Deployment" else "v1",
        "kind": kind,
        "metadata": metadata,
        **rest,
    }


def one_pod(name: str, metadata: Json, pod: Json) -> Json:
    """A Deployment of one replica. `metadata` is the pod's."""
    labels, template = metadata["labels"], {"metadata": metadata, "spec": pod}
    wanted = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}
    return resource("Deployment", {"name": name, "labels": labels}, spec=wanted)


def objects(service: Service) -> list[Json]:
    """The Deployment and the Service."""
    selector, namespace, patch = pod_labels(service), service.site.namespace, service.site.patch or {}
    metadata = {"name": service.name, **({"namespace": namespace} if namespace else {}), "labels": selector}
    # On the pod too, where a change restarts it: new weights under the same path need that.
    weights = {
        key: value for key, value in service.labels.items() if key in ("kiln.model-revision", "kiln.weights")
    }
    scraping = {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(service.container_port),
        "prometheus.io/scheme": "https" if service.tls else "http",
    }
    wanted = {
        "replicas": service.site.replicas or 1,
        # There are no spare GPUs, so one pod stops first. Its successor is queued for them meanwhile.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        # The time in which `kiln deploy` can refuse a pod, before the next one is stopped.
        "minReadySeconds": _PROBE_SECONDS,
        "progressDeadlineSeconds": service.stop_seconds + PULL_SECONDS + service.load_seconds,
        "selector": {"matchLabels": selector},
        "template": {
            "metadata": {"labels": selector, "annotations": weights | scraping},
            "spec": _pod(service),
        },
    }
    ports = [{"name": "http", "port": service.port, "targetPort": "http"}]
    deployment = resource("Deployment", {**metadata, "annotations": service.all_labels}, spec=wanted)
    entrance = resource("Service", metadata, spec={"selector": selector, "ports": ports})
    deployment, entrance = (merged(item, patch.get(item["kind"], {})) for item in (deployment, entrance))
    strategy = (deployment.get("spec") or {}).get("strategy") or {}
    if strategy.get("type") == "Recreate":  # a patch's choice, beside which the API server takes no other
        strategy.pop("rollingUpdate", None)
    _require_lists(deployment, "spec.template.spec.containers", "spec.template.spec.volumes")
    for container in deployment["spec"]["template"]["spec"]["containers"]:
        _require_lists(container, *container.keys() & {"env", "volumeMounts"})
    _require_lists(entrance, "spec.ports")
    return [deployment, entrance]


def pod_spec(service: Service) -> Json:
    """The server's pod, with the site's patch."""
    pod: Json = objects(service)[0]["spec"]["template"]["spec"]
    return pod


def replicas(service: Service) -> int:
    return int(objects(service)[0]["spec"].get("replicas", 1))


def _require_lists(document: Json, *paths: str) -> None:
    """The API server judges the rest of a patch, but kiln itself reads these."""
    for path in paths:
        found: object = document
        for key in path.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        if not (isinstance(found, list) and all(isinstance(item, dict) and "name" in item for item in found)):
            raise UsageError(f"--patch must leave {path} a list of objects that each have a name")
