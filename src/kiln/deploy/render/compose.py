"""A Compose file. `docker compose up --detach` stops the old container before it starts the new one."""

from kiln.deploy.render import spec
from kiln.deploy.render.patch import merged
from kiln.deploy.render.spec import Service
from kiln.deploy.render.yaml import dump, literal
from kiln.formats.schema import Json
from kiln.formats.secrets import API_KEY


def _mount(source: str, target: str) -> Json:
    if source.startswith("/"):
        return {
            "type": "bind",
            "source": literal(source),
            "target": target,
            "bind": {"create_host_path": False},
        }
    return {"type": "volume", "source": source, "target": target}


def compose_file(service: Service) -> str:
    gpus = {"driver": "nvidia", "count": service.gpus, "capabilities": ["gpu"]}
    container: Json = {
        "image": service.image_name,
        "container_name": service.name,
        "command": [literal(word) for word in service.arguments],
        "environment": {
            API_KEY: None,
            **{name: literal(value) for name, value in service.launch.env.items()},
        },
        "labels": {name: literal(value) for name, value in service.all_labels.items()},
        "ports": [
            {"host_ip": service.bind, "published": str(service.port), "target": service.container_port}
        ],
        "volumes": [
            {**_mount(service.model_volume, spec.MODEL), "read_only": True},
            _mount(service.cache_volume, spec.CACHE),
        ],
        **({"deploy": {"resources": {"reservations": {"devices": [gpus]}}}} if service.gpus else {}),
        "shm_size": f"{service.shared_memory_gib}g",
        "ulimits": {"memlock": -1},
        "healthcheck": {"test": ["CMD", *service.health_check], "start_period": f"{service.load_seconds}s"},
        "restart": "unless-stopped" if service.restart else "no",
        "stop_grace_period": f"{service.stop_seconds}s",
    }
    if service.confined:
        container |= {
            "read_only": True,
            "tmpfs": ["/tmp:rw,exec,mode=1777"],
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
        }
    # The weights' volume must exist already: an empty new one would only fail later.
    named = {service.cache_volume: {"name": service.cache_volume}, service.model_volume: {"external": True}}
    volumes = {name: volume for name, volume in named.items() if not name.startswith("/")}
    project = {"name": service.name, "services": {"vllm": container}, "volumes": volumes}
    return dump(merged(project, service.site.patch or {}))
