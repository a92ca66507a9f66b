"""Work that goes on beside training."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


class Background:
    """Runs jobs one at a time, in the order given. A job must call no collective, as training uses the same group.

    Python would wait for an executor's thread before it exits, and a second Ctrl-C must not.
    """

    def __init__(self) -> None:
        self.last: Future[None] = Future()
        self.last.set_result(None)

    def start(self, job: Callable[[], None]) -> Future[None]:
        before, done = self.last, Future[None]()

        def work() -> None:
            before.exception()
            try:
                job()
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=work, name="save", daemon=True).start()
        self.last = done
        return done
