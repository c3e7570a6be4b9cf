"""The features that the profile asks for, and what a server in this container has reported of them."""

from collections.abc import Mapping

from kiln.formats import features
from kiln_vllm.doctor.finding import Finding
from kiln_vllm.facts import Facts
from kiln_vllm.plugin import reports


def check(image: Facts, environ: Mapping[str, str]) -> Finding:
    states = reports.of_running_server()
    if states is None:
        asked = [report.feature for report in features.expected(image.features, environ, ranks=1)]
        return Finding("ok", f"no server runs here; one would be asked for {', '.join(asked) or 'none'}")
    if faults := features.faults(states):
        detail = "\n".join(f"{name} is not active: {why}" for name, why in faults.items())
        return Finding("fail", detail, "If the server has started, mend the cause, or set the switch to 0.")
    return Finding(
        "ok", f"active in the running server: {', '.join(sorted({each.feature for each in states}))}"
    )
