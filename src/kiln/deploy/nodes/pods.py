"""Reading a pod as the API server describes it."""

import json
import re
import secrets

from kiln.deploy.observed import Observed, moment
from kiln.deploy.render import spec
from kiln.deploy.render.patch import merged
from kiln.deploy.waiting import ServerFailure
from kiln.formats.schema import Json
from kiln.release.ledger.entries import now

CONTAINER = "vllm"
_HOPELESS = re.compile("ImagePullBackOff|ErrImageNeverPull|InvalidImageName|(Create|Run)Container.*Error")
_UNSCHEDULED_SECONDS = 300
_STAMP = "kubectl.kubernetes.io/restartedAt"


def server(pod: Json) -> Json:
    containers: list[Json] = pod["containers"]
    return next((each for each in containers if each["name"] == CONTAINER), containers[0])


def unborn(deployment: Json) -> Json:
    """The pod that a Deployment would make."""
    return {
        **deployment["spec"]["template"],
        "metadata": {"creationTimestamp": now(), **deployment["metadata"]},
        "status": {},
    }


def stamped(template: Json) -> Json:
    """A template from which the Deployment makes new pods, whatever else has changed."""
    stamp = f"{now()[:-1]}.{secrets.randbelow(10**6):06}Z"
    return {**template, "metadata": merged(template["metadata"], {"annotations": {_STAMP: stamp}})}


def is_from(pod: Json, template: Json) -> bool:
    ours, theirs = (each["metadata"].get("annotations", {}).get(_STAMP) for each in (pod, template))
    return bool(ours == theirs)


def has_begun(pod: Json) -> bool:
    status = status_of(pod)
    return bool(status.get("state", {}).keys() & {"running", "terminated"} or status.get("restartCount"))


def secret_references(pod: Json) -> list[tuple[str, str | None, str]]:
    """Each as the Secret, its key and the variable. For all of a Secret's keys: None, and their prefix."""
    container = server(pod)
    whole = [
        (item["secretRef"]["name"], None, item.get("prefix", ""))
        for item in container.get("envFrom", ())
        if "secretRef" in item
    ]
    return whole + [
        (reference["name"], reference["key"], item["name"])
        for item in container.get("env", ())
        if (reference := item.get("valueFrom", {}).get("secretKeyRef"))
    ]


def status_of(pod: Json) -> Json:
    return next(
        (each for each in pod["status"].get("containerStatuses", ()) if each["name"] == CONTAINER), {}
    )


def require_hope(pod: Json) -> None:
    waiting = status_of(pod).get("state", {}).get("waiting", {})
    if _HOPELESS.fullmatch(waiting.get("reason", "")):
        raise ServerFailure(f"{waiting['reason']}: {waiting.get('message', '')}")
    for condition in pod["status"].get("conditions", ()):
        is_stuck = condition.get("reason") == "Unschedulable"
        # It waits for the GPUs while the pod before it finishes its requests.
        patience = _UNSCHEDULED_SECONDS + pod["spec"].get("terminationGracePeriodSeconds", 0)
        if is_stuck and moment(now()) - moment(pod["metadata"]["creationTimestamp"]) > patience:
            raise ServerFailure(f"no node can take it: {condition.get('message')}")


def _source(reference: Json) -> str:
    """Whether a Secret is optional matters only when a pod starts."""
    return re.sub(r', "optional": \w+', "", json.dumps(reference, sort_keys=True))


def _variables(container: Json) -> dict[str, str]:
    return {
        item["name"]: _source(item["valueFrom"])
        if "valueFrom" in item
        else item.get("value", "").replace("$$", "$")
        for item in container.get("env", ())
    }


def observed(pod: Json, deployment: Json, entrance: Json | None) -> Observed:
    container, status = server(pod["spec"]), status_of(pod)
    volumes = {
        volume["name"]: volume.get("hostPath", {}).get("path")
        or volume.get("persistentVolumeClaim", {}).get("claimName")
        for volume in pod["spec"].get("volumes", ())
    }
    mounts = {mount["mountPath"]: volumes.get(mount["name"]) for mount in container.get("volumeMounts", ())}
    asked_for = _variables(server(deployment["spec"]["template"]["spec"]))
    running = "running" in status.get("state", {})
    ended = status.get("state", {}).get("terminated") or status.get("lastState", {}).get("terminated")
    ending = (
        f"exited with status {ended.get('exitCode')} ({ended.get('reason')})"
        if ended
        else "has no running pod"
    )
    return Observed(
        name=pod["metadata"]["name"],
        running=running,
        restarts=status.get("restartCount", 0),
        image=container["image"],
        image_id=status.get("imageID", ""),
        args=tuple(word.replace("$$", "$") for word in container.get("args", ())),
        # The rest were added by the cluster's own webhooks.
        env={name: value for name, value in _variables(container).items() if name in asked_for},
        labels=deployment["metadata"].get("annotations", {}),
        address=("", entrance["spec"]["ports"][0]["port"]) if entrance else None,
        model_volume=mounts.get(spec.MODEL),
        cache_volume=mounts.get(spec.CACHE),
        created=moment(pod["metadata"]["creationTimestamp"]),
        state="is running" if running else ending,
        entrypoint=tuple(container.get("command", ())),
        id=pod["metadata"].get("uid", ""),
        has_crashed=bool(ended) and not running,
        is_halted=deployment["spec"].get("replicas") == 0,
    )
