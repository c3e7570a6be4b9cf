"""What a new release takes over from the one that is pinned."""

from dataclasses import replace

from kiln.formats.launch import Launch
from kiln.release.ledger.entries import Entry

# Without one of these, clients could not reach the server, or it would be less protected than it was.
_FOR_CLIENTS = (
    *("host", "port", "root-path", "served-model-name", "middleware", "enable-ssl-refresh"),
    *("ssl-certfile", "ssl-keyfile", "ssl-ca-certs", "ssl-cert-reqs", "ssl-ciphers"),
    *("allowed-origins", "allowed-methods", "allowed-headers", "allow-credentials"),
)


def same_model(launch: Launch, current: Entry | None) -> Launch:
    """A revision belongs to its model."""
    if current is None or launch.model not in (None, current.launch.model):
        return launch
    return replace(launch, model=current.launch.model, revision=launch.revision or current.launch.revision)


def same_clients(launch: Launch, current: Entry | None) -> Launch:
    given = launch.serve_flags().values
    before = current.launch.serve_flags().settings if current else ()
    kept = [each for each in before if each.name in _FOR_CLIENTS and each.name not in given]
    return replace(launch, args=(*launch.args, *(word for each in kept for word in each.words)))


def without_client_flags(launch: Launch, only_of: Launch | None = None) -> Launch:
    """Without those that each site has for itself; or with `only_of`, those that it sets too."""
    names = set(_FOR_CLIENTS) & set(only_of.serve_flags().values) if only_of else set(_FOR_CLIENTS)
    args = launch.args
    for setting in launch.serve_flags().settings:
        count = len(setting.words)
        for at in range(len(args)) if setting.name in names else ():
            if args[at : at + count] == setting.words:
                args = args[:at] + args[at + count :]
                break
    return replace(launch, args=args)
