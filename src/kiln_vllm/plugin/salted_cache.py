"""For a feature that keeps what it has worked out from a request, since the agent's next turn repeats it."""

import sys
import threading
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")

# In bytes, for an entry's tuples, its salt and its places in the cache's tables.
_OVERHEAD = 600


class SaltedCache(Generic[Value]):
    """Bounded in bytes, and safe in threads.

    A hit shows in a reply's time. So a request finds only what was stored under its own `cache_salt`.
    """

    def __init__(self, mib: int) -> None:
        self._entries = LRUCache(mib << 20, getsizeof=itemgetter(1))
        self._lock = threading.Lock()

    def get(self, salt: str | None, key: str | bytes) -> Value | None:
        with self._lock:
            return self._entries.get((salt, key), (None,))[0]

    def put(self, salt: str | None, key: str | bytes, value: Value) -> None:
        """The size of what `value` refers to is not counted."""
        size = sys.getsizeof(key) + sys.getsizeof(value) + _OVERHEAD
        with self._lock:
            if size <= self._entries.maxsize:
                self._entries[salt, key] = value, size
