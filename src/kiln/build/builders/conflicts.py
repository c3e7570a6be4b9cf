"""Two packages may share a path only if they agree on its contents."""

from kiln.errors import KilnError


def conflict(path: str, first: str, second: str) -> KilnError:
    return KilnError(
        f"{first} and {second} both own /{path}, with different contents. Say which wins in "
        f'nix/locks/conflicts.nix:\n  {{ path = "{path}"; winner = "{first}"; loser = "{second}"; }}'
    )
