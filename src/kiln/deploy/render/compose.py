"""A Compose file. `docker compose up --detach` stops the old container before it starts the new one."""

from kiln.deploy.render import spec
from kiln.deploy.render.patch import merged
from kiln.deploy.render.spec import Service
from kiln.deploy.render.yaml import literal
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


def project(service: Service) -> Json:
    chosen = {"device_ids": service.gpu_ids} if service.gpu_ids else {"count": service.gpus}
    gpus = {"driver": "nvidia", **chosen, "capabilities": ["gpu"]}
    host, port = service.published
    container: Json = {
        "image": service.image_name,
        "container_name": service.name,
        "command": [literal(word) for word in service.command],
        "environment": {
            **dict.fromkeys(service.secret_names),
            **({API_KEY: spec.REQUIRED_KEY} if service.demands_key else {}),
            **{name: literal(value) for name, value in service.env.items()},
        },
        "labels": {name: literal(value) for name, value in service.all_labels.items()},
        "ports": [{"host_ip": host, "published": str(port), "target": service.container_port}],
        "volumes": [
            {**_mount(service.model_volume, spec.MODEL), "read_only": True},
            _mount(service.cache_volume, spec.CACHE),
        ],
        **({"deploy": {"resources": {"reservations": {"devices": [gpus]}}}} if service.gpus else {}),
        "shm_size": f"{service.shared_memory_gib}g",
        "ulimits": {"memlock": -1},
        "healthcheck": {
            "test": ["CMD", *map(literal, service.health_check)],
            "start_period": f"{service.load_seconds}s",
        },
        "restart": "unless-stopped" if service.restart else "no",
        "stop_grace_period": f"{service.stop_seconds}s",
    }
    if service.rotates_logs and "logging" not in service.site.compose_server:
        limits = {"max-size": f"{spec.LOG_MEGABYTES}m", "max-file": str(spec.LOG_FILES)}
        container["logging"] = {"driver": "json-file", "options": limits}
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
    whole = {"name": service.name, "services": {"vllm": container}, "volumes": volumes}
    patched: Json = merged(whole, service.site.patch or {})
    return patched
