"""python -m benchmarks.peers.waiting MODULE ...: imports the libraries, and runs MODULE when standard input ends.

So a job can start while the one before it still has the device.
"""

import importlib
import runpy
import sys

_SLOW_TO_IMPORT = {
    "shardtune.launch.train": ["shardtune.trainers.run", "torch._inductor.compile_fx"],
    "benchmarks.peers.trl_sft": ["deepspeed", "trl.trainer.sft_trainer"],
    "benchmarks.peers.trl_dpo": ["deepspeed", "trl.trainer.dpo_trainer"],
}

if __name__ == "__main__":
    del sys.argv[0]
    for name in _SLOW_TO_IMPORT.get(sys.argv[0], ["torch._inductor.compile_fx"]):
        importlib.import_module(name)
    sys.stdin.read()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
