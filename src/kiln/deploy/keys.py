"""The API key and other secrets that a server gets by reference, and the rule that no server is left open."""

from dataclasses import dataclass, replace
from functools import partial

from kiln.deploy import questions
from kiln.deploy.nodes import Node
from kiln.deploy.observed import Observed
from kiln.errors import KilnError
from kiln.formats.secrets import API_KEY
from kiln.system.progress import note


@dataclass(frozen=True)
class Decision:
    changed: list[str]  # the variables for which the running server has other values
    must_ask: bool  # the new server is a failure if it answers without a key


def decide(node: Node, old: Observed | None, *, is_rollback: bool, is_urgent: bool) -> Decision:
    """Give the node the values for its new server. Those that nobody offers are the old server's.

    A rollback is never refused. It `is_urgent` as `rollback --deploy`, and not as a later `deploy`.
    """
    service, offered, held = node.service, node.offered_values(), node.held_values(old)
    wanted = [API_KEY, *service.site.variable_names]
    kept = {name: held[name] for name in wanted if held.get(name) and name not in offered}
    for name in kept:
        note(f"{name} is not set {node.source_of_values}, so the new server keeps the old one's")
    # Whoever rolls back at night may have no key, or one that has been revoked.
    keeps_key = is_urgent or (is_rollback and not offered.get(API_KEY))
    if keeps_key and held.get(API_KEY) and offered.get(API_KEY, held[API_KEY]) != held[API_KEY]:
        note(f"{API_KEY} {node.source_of_values} is not the running server's key")
        kept[API_KEY] = held[API_KEY]
    values = offered | kept
    node.values = {
        name: values[name] for name in wanted if name in values
    }  # the client reads the rest itself
    absent = frozenset(name for name in wanted if not values.get(name))
    changed = [name for name, value in values.items() if value != held.get(name, "")]
    if is_rollback:
        node.service = replace(service, absent=absent)
        if service.demands_key and API_KEY in absent:
            note(f"warning: the server has no API key, and others can reach it. {node.how_to_set(API_KEY)}")
        return Decision(changed, must_ask=False)
    for name in absent & set(service.site.secret_env or ()):
        raise KilnError(f"--secret-env {name} has no value. {node.how_to_set(name)}. No server was touched")
    asked = bool(old and old.running and questions.asks_for_key(partial(node.python_in, old.name), old.flags))
    # kiln cannot read a --config file, but the old server shows whether it holds a key.
    same_file = bool(asked and old and old.flags.config and old.flags.config == service.flags.config)
    has_key = API_KEY not in absent or service.has_own_key or same_file
    if same_file:
        node.service = replace(service, absent=absent)
    if old and API_KEY in kept and len(set(old.flags.get("api-key") or ())) > 1:
        raise KilnError(
            f"{old.name} takes several API keys, and {API_KEY} holds one. Choose the one that stays. "
            f"{node.how_to_set(API_KEY)}. No server was touched"
        )
    if not has_key and service.demands_key:
        raise KilnError(
            f"{service.name} would answer anybody who can reach it, as it has no API key. "
            f"{node.how_to_set(API_KEY)}, or allow that with `kiln site CHANNEL --no-api-key`. "
            "No server was touched"
        )
    if old and asked and not has_key and API_KEY not in offered and not service.site.no_api_key:
        raise KilnError(
            f"{old.name} asks for an API key that kiln cannot find, and the new server would ask for none. "
            f"{node.how_to_set(API_KEY)}, or set it empty to turn the key off. No server was touched"
        )
    return Decision(changed, must_ask=has_key and (asked or service.is_exposed))
