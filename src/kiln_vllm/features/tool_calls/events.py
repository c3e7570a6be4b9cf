"""What the scanner has found so far."""

from typing import Literal

Kind = Literal["reasoning", "content", "name", "arguments"]
Event = tuple[Kind, str]
"""A `name` begins a call. The others are parts of a text, and `arguments` belong to the latest call."""


class Prose:
    """Passes text on, but holds white space back until more text follows."""

    def __init__(self, kind: Kind, events: list[Event]) -> None:
        self._kind, self._events = kind, events
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self._held.append(body)
            self.flush()
        if space := text[len(body) :]:
            self._held.append(space)

    def flush(self) -> None:
        if self._held:
            self._events.append((self._kind, "".join(self._held)))
            self._held = []
