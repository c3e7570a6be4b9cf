"""What a server says of the two places that keep histories off the GPUs."""

from dataclasses import dataclass

HOST_CACHE, STORE = "host-cache", "store"
_TITLES = {HOST_CACHE: "host cache", STORE: "history store"}


@dataclass(frozen=True)
class Tier:
    name: str
    active: bool
    detail: str = ""  # its size, or else why it is not in use

    @property
    def summary(self) -> str:
        return self.detail if self.active else f"none, since {self.detail}"

    def __str__(self) -> str:
        return f"{_TITLES[self.name]}: {self.summary}"
