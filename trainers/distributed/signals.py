"""A request to stop, which the ranks agree to honour at the same point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from shardtune.configs.errors import RunError
from shardtune.trainers.distributed.ranks import Ranks

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


class Interrupted(RunError):
    """The exit status is not 0, so that `torchrun --max-restarts` and schedulers know that work is left."""

    label = ""

    def __init__(self, number: int, advice: str) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {advice}")
        self.exit_status = 128 + number


class Signals:
    def __init__(self, ranks: Ranks, advice: str) -> None:
        self.ranks, self.advice = ranks, advice
        self.received = 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Note signals for `check`, in place of dying of them. A second Ctrl-C still ends the process."""
        can_listen = threading.current_thread() is threading.main_thread()
        heeded = [each for each in _SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._note) for number in heeded if can_listen}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def check(self) -> None:
        """Raise on all ranks if any has had a signal. All call this together."""
        if number := self.ranks.highest(self.received):
            raise Interrupted(number, self.advice)

    def _note(self, number: int, frame: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
