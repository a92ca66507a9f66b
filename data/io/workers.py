"""`map` in forked processes or in threads, in order, and never far ahead of whoever takes the results."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from shardtune.configs.errors import RunError

T = TypeVar("T")
R = TypeVar("R")

_work: Callable[[Any], Any]


def map_forked(work: Callable[[T], R], tasks: Iterable[T], processes: int) -> Iterator[tuple[T, R]]:
    """Each task with its result, in order. The workers are forks, so `work` may use all that this process holds."""
    tasks = iter(tasks)
    is_alone = processes < 2 or multiprocessing.current_process().daemon
    # The first is done here, so that a small job forks nothing and the workers inherit what `work` has cached.
    yield from ((task, work(task)) for task in islice(tasks, None if is_alone else 1))
    if not (first := list(islice(tasks, 1))):
        return
    under_way: deque[tuple[T, Future[R]]] = deque()
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _begin, (work,))
    try:
        for task in chain(first, tasks):
            under_way.append((task, pool.submit(_do, task)))
            if len(under_way) > 2 * processes:
                done, future = under_way.popleft()
                yield done, future.result()
        yield from ((done, future.result()) for done, future in under_way)
    except BrokenProcessPool as error:
        raise RunError("A process that prepared the data was killed, most likely for lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # a collection would touch, and so copy, every page of the parent's objects
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads are not forked along
    if torch := sys.modules.get("torch"):  # nor are these, and an image processor would wait for them
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _do(task: Any) -> Any:
    return _work(task)


def _end_with_parent() -> None:
    """A worker that outlived a killed job would go on holding its locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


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
