"""Each module's position in the process, by which ranks match their amaxes when no model is bound to the recipe.

Modules that are built take the even positions, and copies the odd ones. So a copy that one rank alone makes, such as a
moving average, shifts no module that is built later.
"""

import contextlib
import threading
from collections.abc import Iterator

SIGNATURES: dict[int, int] = {}  # for each position that was ever taken, a checksum of its module's shapes
_next = [0, 1]
_lock = threading.Lock()


def take_position(is_copy: bool) -> int:
    with _lock:
        position = _next[is_copy]
        _next[is_copy] += 2
    return position


def end_of_built() -> int:
    """A position above those of all modules that were built."""
    return _next[False]


@contextlib.contextmanager
def positions_restored() -> Iterator[set[int]]:
    """On leaving, frees the positions that were taken inside, and puts them in the set that it gave."""
    before, freed = list(_next), set[int]()
    try:
        yield freed
    finally:
        for first, end in zip(before, _next, strict=True):
            freed.update(range(first, end, 2))
        for position in freed:
            SIGNATURES.pop(position, None)
        _next[:] = before
