"""Serve, and print what the log, the metrics and the doctor say of the features."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from kiln.formats import server_log
from kiln_vllm import facts
from kiln_vllm.selftest import server

model, *flags = sys.argv[1:]
image = facts.read()
with server.serve(Path(model), Path("/cache/log"), flags, {}, 600) as running:
    running.post("/v1/completions", prompt=[500], max_tokens=2)
    with running.open("/metrics") as response:
        families = {
            each.name: each.samples for each in text_string_to_metric_families(response.read().decode())
        }
    ports = {each.laddr.ip for each in psutil.net_connections("tcp") if each.status == "LISTEN"}
    doctor = subprocess.run(["kiln-doctor", "--json", "-tp=1"], capture_output=True).stdout
    checks = server_log.check(
        running.log(), server_log.Asked(image.args, flags, image.env, features=image.features)
    )
told = {
    "listening": sorted(ports),
    "image": families["kiln_image_info"][0].labels,
    "metrics": {
        each.labels["feature"]: [each.value, each.labels["reason"]]
        for each in families["kiln_feature_active"]
    },
    "doctor": json.loads(doctor)["checks"]["features"],
    "gate": {
        each.name.removeprefix("feature "): each.ok for each in checks if each.name.startswith("feature ")
    },
}
print(json.dumps(told))
