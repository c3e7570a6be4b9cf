"""How to run a release, by digest, under each runtime."""

from kiln.deploy.render import compose, docker, kubernetes
from kiln.deploy.render.spec import Service, service
from kiln.deploy.render.yaml import dump

__all__ = ["Service", "rendered", "service"]


def rendered(service: Service) -> str:
    """The service in its site's format."""
    runtime = service.site.runtime
    if runtime == "kubernetes":
        return dump(*kubernetes.objects(service))
    return dump(compose.project(service)) if runtime == "compose" else docker.command(service, runtime)
