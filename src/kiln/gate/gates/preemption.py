"""The check that the replay and the long prompts share."""

from kiln.formats.server_log import Check
from kiln.gate.measure.metrics import Gain


def check(gain: Gain, is_vllm: bool) -> Check:
    if gain.restarted:
        return Check("preemptions", False, "unknown, because the server restarted")
    if gain.preemptions is None:
        # From vLLM, a missing counter must not pass for a zero.
        return Check("preemptions", False if is_vllm else None, "/metrics does not count them")
    return Check("preemptions", gain.preemptions == 0, f"{gain.preemptions:g}")
