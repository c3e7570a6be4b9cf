"""Flux and Argo CD put back what git holds, which would undo a deploy or a rollback within minutes."""

import shlex

from kiln.deploy.client import Client
from kiln.formats.schema import Json
from kiln.system.progress import note


def pause(client: Client, deployment: Json) -> None:
    """Tell whichever of them manages the Deployment to leave it alone."""
    metadata = deployment["metadata"]
    marks = {**metadata.get("labels", {}), **metadata.get("annotations", {})}
    application = marks.get("argocd.argoproj.io/tracking-id") or marks.get("argocd.argoproj.io/instance")
    if "kustomize.toolkit.fluxcd.io/name" in marks:
        tool, what = "Flux", ["deployment", metadata["name"]]
        key, value = "kustomize.toolkit.fluxcd.io/reconcile", "disabled"
    elif application:
        # An Application outside Argo CD's own namespace is named NAMESPACE_NAME.
        namespace, _, name = application.partition(":")[0].rpartition("_")
        tool, what = "Argo CD", ["applications.argoproj.io", name, f"--namespace={namespace or 'argocd'}"]
        key, value = "argocd.argoproj.io/skip-reconcile", "true"
    else:
        return
    said = client.call("annotate", "--overwrite", *what, f"{key}={value}")
    if said.ok:
        resume = shlex.join([*client.command, "annotate", *what, f"{key}-"])
        note(f"{tool} is paused, or it would undo this. Commit what `kiln render` prints, then run: {resume}")
    else:
        note(
            f"warning: {tool} WILL UNDO THIS. Pause it, or commit what `kiln render` prints: "
            f"{client.failure('annotate', said)}"
        )
