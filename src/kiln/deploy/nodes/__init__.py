"""One module for each runtime that `kiln deploy` drives."""

from kiln.deploy.nodes.base import Node
from kiln.deploy.nodes.compose import Compose
from kiln.deploy.nodes.containers import Containers
from kiln.deploy.nodes.kubernetes import Kubernetes
from kiln.deploy.render import Service

__all__ = ["Node", "node_for"]


def node_for(service: Service) -> Node:
    if service.site.runtime == "kubernetes":
        return Kubernetes(service)
    return Compose(service) if service.site.runtime == "compose" else Containers(service)
