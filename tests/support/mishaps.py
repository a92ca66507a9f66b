"""Things that go wrong inside a rank. Each is given to a job as its `setup`, through `functools.partial`."""

import os
import signal
import time


def before_step(number, action, rank=0):
    from shardtune.trainers.loop import Loop

    run = Loop.run

    def watched(loop):
        update = loop.engine.update

        def update_after_mishap(*arguments):
            if loop.progress.step + 1 == number and loop.ranks.rank == rank:
                action()
            return update(*arguments)

        loop.engine.update = update_after_mishap
        run(loop)

    Loop.run = watched


def on_call(target, count, action, rank=0):
    """Does `action` just before the `count`th call of the dotted name `target`."""
    from pkgutil import resolve_name

    path, _, name = target.rpartition(".")
    owner, calls = resolve_name(path), []
    function = getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == count and os.environ["RANK"] == str(rank):
            action()
        return function(*arguments, **keywords)

    setattr(owner, name, counted)


def signal_self(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def die():
    signal_self(signal.SIGKILL)


def stall():
    time.sleep(200)


def fail():
    raise ZeroDivisionError("a bug in one rank")
