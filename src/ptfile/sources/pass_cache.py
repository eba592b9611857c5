"""`PassCache`: what a pass holds on to while it is on one tensor, since many boxes need it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

MOST_EACH = 2  # a box across a boundary needs the value before it and the one after
T = TypeVar("T")


class PassCache:
    """Keeps the last `MOST_EACH` values that were made for each owner.

    It cannot know what a slower thread still needs. So a tensor with more values than that says
    `_wants_boxes_in_order`, or else they may be made twice.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owners: dict[object, tuple[threading.Lock, dict[object, Any]]] = {}

    def __len__(self) -> int:
        return len(self._owners)

    def get(self, owner: object, key: object, make: Callable[[], T]) -> T:
        with self._lock:
            making, values = self._owners.setdefault(owner, (threading.Lock(), {}))
        with making:
            if key not in values:
                if len(values) == MOST_EACH:
                    del values[next(iter(values))]
                values[key] = make()
            value: T = values[key]
            return value

    def drop(self, owners: Iterable[object]) -> None:
        with self._lock:
            for owner in owners:
                self._owners.pop(owner, None)
