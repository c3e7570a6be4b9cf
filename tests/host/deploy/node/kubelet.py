"""Stands in for a scheduler and a kubelet, which need more of a machine than a test may take.

It runs each pod's container under the node's podman, and reports its state to the real API server.
"""

import json
import threading
from contextlib import contextmanager

# The real kubectl, but for the two verbs that the API server hands on to a kubelet.
KUBECTL = """#!/bin/sh
case "$1 $2" in
--namespace=*" exec") pod=$3; shift 5; exec podman exec "$pod" "$@" ;;
--namespace=*" logs") exec podman logs "$3" ;;
esac
exec {kubectl} "$@"
"""


def _start(node, pod, claims):
    [container] = pod["spec"]["containers"]
    words = [
        "--name",
        pod["metadata"]["name"],
        f"--pull={'never' if container['imagePullPolicy'] == 'Never' else 'missing'}",
    ]
    volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", ())}
    for mount in container.get("volumeMounts", ()):
        if claim := volumes[mount["name"]].get("persistentVolumeClaim"):
            words.append(f"--volume={claims[claim['claimName']]}:{mount['mountPath']}")
    words += [f"--env={item['name']}={item['value']}" for item in container.get("env", ()) if "value" in item]
    words += [
        f"--publish=127.0.0.1:{node.port}:{port['containerPort']}" for port in container.get("ports", ())
    ]
    words += [f"--entrypoint={program}" for program in container.get("command", ())]
    args = [word.replace("$$", "$") for word in container["args"]]
    return bool(node.podman("run", "--detach", *words, container["image"], *args, check=False))


def _status(pod, found):
    [container] = pod["spec"]["containers"]
    if found is None:
        phase, state = "Pending", {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}
    elif found["State"] == "running":
        phase, state = "Running", {"running": {}}
    else:
        once = pod["spec"]["restartPolicy"] == "Never"
        phase = "Running" if not once else "Failed" if found["ExitCode"] else "Succeeded"
        state = {"terminated": {"exitCode": found["ExitCode"], "reason": "Error"}}
    status = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
    return {"status": {"phase": phase, "containerStatuses": [{**status, "ready": False, "state": state}]}}


@contextmanager
def kubelet(node, call, namespace, claims):
    path, over, reported = f"/api/v1/namespaces/{namespace}/pods", threading.Event(), {}

    def work():
        while not over.wait(0.5):
            pods = {pod["metadata"]["name"]: pod for pod in call("GET", path)[1]["items"]}
            for name in reported.keys() - pods.keys():
                node.podman("rm", "--force", "--time=0", name, check=False)
                del reported[name]
            for name in pods.keys() - reported.keys():
                _start(node, pods[name], claims)
            listed = {
                item["Names"][0]: item for item in json.loads(node.podman("ps", "--all", "--format=json"))
            }
            for name, pod in pods.items():
                if (status := _status(pod, listed.get(name))) != reported.get(name):
                    call("PATCH", f"{path}/{name}/status", json.dumps(status), "application/merge-patch+json")
                    reported[name] = status

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
