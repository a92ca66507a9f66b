"""The user's functions that a model may call. A call only names one and gives it JSON values: its text never runs."""

import inspect
import json
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any, NamedTuple

from shardtune.configs.errors import UserError
from shardtune.configs.text import without_surrogates
from shardtune.data.dialogue.items import ToolCall
from shardtune.data.dialogue.tools import named_tools
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.replies.rewards import start_async

_AGAIN_SECONDS = 0.5
"""A tool that swallows its time-out is stopped again and again."""


class Result(NamedTuple):
    text: str
    has_failed: bool = False


class _OutOfTime(BaseException):
    """A tool's own `except Exception` lets it through."""


class Tools:
    def __init__(self, references: Sequence[str], timeout: float) -> None:
        self.functions, self.timeout = named_tools(references), timeout
        self.too_late = f"The call took longer than {timeout:g} s."
        if self.functions and threading.current_thread() is not threading.main_thread():
            raise UserError("Only the main thread can stop a tool that hangs, so train there when you give --tools.")

    def results(self, calls: Sequence[ToolCall], ranks: Ranks) -> list[Result]:
        """All ranks call it, and the main one does the work. Async tools run side by side, and others in order."""
        begun = []
        for call in calls:
            begun.append(self._begin(call) if ranks.is_main else partial(Result, ""))
            ranks.wait_for_all()  # so that no rank waits for longer than one call may take
        return ranks.from_main(lambda: [result() for result in begun])

    def _begin(self, call: ToolCall) -> Callable[[], Result]:
        if call.name not in self.functions:
            return partial(_failure, f"Tool {call.name} not found.")
        try:
            with redirect_stdout(sys.stderr), self._in_time():  # standard output may be for a command's JSON
                value = self.functions[call.name](**json.loads(call.arguments))
                if not inspect.isawaitable(value):
                    return partial(Result, _text(value))
        except (Exception, SystemExit, _OutOfTime) as error:
            return partial(_failure, error)
        return partial(self._awaited, start_async(value), time.monotonic() + self.timeout)

    def _awaited(self, running: Future[Any], deadline: float) -> Result:
        if not wait([running], max(deadline - time.monotonic(), 0)).done:
            running.cancel()
            return _failure(self.too_late)
        try:
            return Result(_text(running.result()))
        except Exception as error:
            return _failure(error)

    @contextmanager
    def _in_time(self) -> Iterator[None]:
        """A signal ends a loop or a wait, where a thread that was given up on would go on for the whole run."""

        def stop(*_: object) -> None:
            raise _OutOfTime(self.too_late)

        handler = signal.signal(signal.SIGALRM, stop)
        timer = signal.setitimer(signal.ITIMER_REAL, self.timeout, _AGAIN_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)


def _text(value: object) -> str:
    """No tokenizer takes half an emoji."""
    return without_surrogates(str(value))


def _failure(error: object) -> Result:
    """As TRL words it."""
    return Result(_text({"error": str(error)}), has_failed=True)
