"""How to run a release, by digest, under each runtime."""

from kiln.deploy.render.compose import compose_file
from kiln.deploy.render.docker import docker_argv, docker_command
from kiln.deploy.render.kubernetes import kubernetes_manifest
from kiln.deploy.render.spec import Service, service

__all__ = [
    "Service",
    "compose_file",
    "docker_argv",
    "docker_command",
    "kubernetes_manifest",
    "rendered",
    "service",
]


def rendered(service: Service) -> str:
    """The service in its site's format."""
    runtime = service.site.runtime
    if runtime == "kubernetes":
        return kubernetes_manifest(service)
    return compose_file(service) if runtime == "compose" else docker_command(service, runtime)
