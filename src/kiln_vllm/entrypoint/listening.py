"""Where the server and its ranks listen if they are not told."""

import socket

from kiln.formats import flags
from kiln.formats.flags import Flags

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
_REACH_OTHER_MACHINES = ("data-parallel-address", "ec-transfer-config", "weight-transfer-config")


def between_ranks(asked: Flags) -> dict[str, str]:
    """The ranks' ports take no key, so on one machine they stay on loopback."""
    is_spread = asked.number("nnodes", 1) > 1 or asked.get("distributed-executor-backend") == "ray"
    transfer = asked.get("kv-transfer-config")  # with no connector, it only tunes the host cache
    has_connector = isinstance(transfer, dict) and transfer.get("kv_connector")
    return {} if is_spread or has_connector or any(map(asked.get, _REACH_OTHER_MACHINES)) else _LOOPBACK


def on_both_families(asked: Flags) -> Flags:
    """vLLM's own default is IPv4 alone, which a probe in an IPv6 cluster cannot reach."""
    if asked.get("host") or asked.get("uds") or not _has_dual_stack():
        return asked
    return flags.parse(["--host=::"]).over(asked)


def _has_dual_stack() -> bool:
    """Whether a socket on `::` takes IPv4 too, with the options that vLLM leaves as they are."""
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::", 0))
            return not probe.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
    except OSError:
        return False
