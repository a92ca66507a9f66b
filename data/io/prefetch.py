"""Work that is done in other threads before it is asked for."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 2
"""One runs Python while the other copies rows or waits for the disk."""


def map_ahead(work: Callable[[T], R], items: Iterable[T], set_up: Callable[[], None] | None = None) -> Iterator[R]:
    """As `map`, with the next two results under way. Each thread first calls `set_up`."""
    under_way: deque[Future[R]] = deque()
    with ThreadPoolExecutor(_THREADS, "ahead", set_up) as threads:
        for item in items:
            under_way.append(threads.submit(work, item))
            if len(under_way) > _THREADS:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
