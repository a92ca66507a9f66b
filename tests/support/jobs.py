"""Real DeepSpeed ranks on CPU, talking over gloo on loopback.

Importing the libraries takes longer than a tiny run, so ranks are forked from a server that has imported them once.
`torchrun` starts them the way that users do.
"""

import gc
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
from torch.distributed import TCPStore

from tests.support.families import load_published
from tests.support.tiny import ROOT, as_argv

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.warm"])
_TIME_LIMIT = 240


@dataclass
class Finished:
    statuses: list[int]
    output: str
    folder: Path

    @property
    def rows(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def paths(self):
        return json.loads((self.folder / "paths.json").read_text())

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

    def weights(self):
        return load_published(self.folder / "model").state_dict()


class Job:
    """`train` on `ranks` processes. Each first calls `setup`, a function at a module's top level, if there is one.

    `argv` is a whole command line, to be run as it is.
    """

    def __init__(self, ranks=1, setup=None, command="train", argv=None, **flags):
        self.scratch = Path(tempfile.mkdtemp(dir=Path.cwd(), prefix="job-"))
        flags = {"output_dir": self.scratch / "run", "cache_dir": Path.cwd() / "cache", **flags}
        flags = flags if "config" in flags else {"report": False, "eval_generations": 0} | flags  # they take time
        self.folder = Path(flags["output_dir"])
        self.store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun keeps one
        shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.store.port)}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # Python 3.11 does not pass it on
            forkserver.ensure_running()
        self.processes = []
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            place["TORCHELASTIC_ERROR_FILE"] = str(self.scratch / "attempt_0" / str(rank) / "error.json")
            arguments = (shared | place, self.scratch / "output", setup, argv or [command, *as_argv(flags)])
            self.processes.append(_FORKS.Process(target=_be_a_rank, args=arguments))
            self.processes[-1].start()

    def wait_until(self, condition):
        wait_until(condition, lambda: all(process.is_alive() for process in self.processes))

    def finish(self, grace=5.0):
        """Wait for all ranks. As under torchrun, the others are killed `grace` seconds after one has failed."""
        deadline = time.monotonic() + _TIME_LIMIT
        while (alive := [process for process in self.processes if process.is_alive()]) and time.monotonic() < deadline:
            wait([process.sentinel for process in alive], deadline - time.monotonic())
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline, time.monotonic() + grace)
        for process in self.processes:
            process.kill()
            process.join()
        output = (self.scratch / "output").read_text()
        return Finished([process.exitcode for process in self.processes], output, self.folder)


def train(ranks=1, setup=None, **flags):
    """A job that must succeed."""
    finished = Job(ranks, setup, **flags).finish()
    assert finished.statuses == [0] * ranks, finished.output
    return finished


def torchrun(*options, env=None, **flags):
    """Starts `torchrun OPTIONS launch/train.py FLAGS`, with both its streams in `stdout`."""
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, options), str(ROOT / "launch" / "train.py")]
    argv = as_argv({"cache_dir": Path.cwd() / "cache", **flags})
    return subprocess.Popen(
        command + argv, env=os.environ | (env or {}), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_until(condition, is_running, pause=0.05):
    deadline = time.monotonic() + _TIME_LIMIT
    while not condition():
        assert is_running() and time.monotonic() < deadline
        time.sleep(pause)


def one_node(ranks):
    return "--nproc_per_node", ranks, "--master_addr", "127.0.0.1", "--master_port", free_port()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _be_a_rank(environment, output, setup, argv):
    from shardtune.launch.main import main

    os.environ.clear()
    os.environ.update(environment)
    with output.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    gc.freeze()  # DeepSpeed collects garbage often, and would walk all that was imported
    torch.set_num_threads(1)  # after a fork torch renews its pool at the first use, and two threads would race to do it
    if setup:
        setup()
    main(argv)
