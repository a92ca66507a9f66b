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
            if loop.progress.step + 1 == number:
                wait_for_saves(loop)
                if loop.ranks.rank == rank:
                    action()
            return update(*arguments)

        loop.engine.update = update_after_mishap
        run(loop)

    Loop.run = watched


def wait_for_saves(loop):
    """So that what is on disk at the mishap does not depend on timing."""
    loop.checkpoints.background.last.exception()
    loop.ranks.wait_for_all()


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


def flip_byte(path, share=0.5):
    """In place, and with the file's time kept, as a failing disk does it."""
    before = path.stat()
    with path.open("r+b") as file:
        offset = int(before.st_size * share)
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
