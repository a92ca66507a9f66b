"""Work that is done in other threads before it is asked for."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(
    work: Callable[[T], R], items: Iterable[T], set_up: Callable[[], None] | None = None, threads: int = 2
) -> Iterator[R]:
    """As `map`, with a result under way in each thread. With two, one runs Python while the other waits or copies."""
    under_way: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads, "prefetch", set_up) as pool:
        for item in items:
            under_way.append(pool.submit(work, item))
            if len(under_way) > threads:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
