"""Every use of a name that DeepSpeed does not offer publicly, each with its reason."""

import deepspeed


def skip_shared_memory_op() -> None:
    """On CPU, DeepSpeed compiles an all-reduce that only inference uses, and fails where there is no compiler.

    This replaces the whole table of ops that could be built, so it is for CPU ranks only.
    """
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
