"""Where the server listens if it is not told."""

import socket

from kiln.formats import flags
from kiln.formats.flags import Flags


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
