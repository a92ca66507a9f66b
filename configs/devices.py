"""What the makers' data sheets say of common GPUs."""

from dataclasses import dataclass

from shardtune.configs.errors import UserError, suggestion

GIB = 2**30


@dataclass(frozen=True)
class Device:
    name: str
    memory_gib: float
    """The memory that the driver reports, a little under the number in the card's name."""
    tflops: float
    """The rate of dense products in 16 bits."""
    link_gb_per_second: float
    """The bandwidth to another GPU in the node, one way."""
    is_cpu: bool = False


# The first whose name's words are all in a device's own name is that device.
GPUS = [
    Device("B200", 178, 2250, 900),
    Device("H200-NVL", 140, 835, 64),
    Device("H200", 140, 989, 450),
    Device("H100-NVL", 93, 835, 64),
    Device("H100-PCIe", 79, 756, 64),
    Device("H100", 79, 989, 450),
    Device("A100-40GB", 39.4, 312, 300),
    Device("A100", 79, 312, 300),
    Device("L40S", 44.4, 362, 32),
    Device("RTX-4090", 23.6, 165, 32),
]


def find_gpu(name: str) -> Device | None:
    return next((gpu for gpu in GPUS if all(word in name.upper() for word in gpu.name.upper().split("-"))), None)


def named_gpu(name: str) -> Device:
    if gpu := find_gpu(name):
        return gpu
    names = [gpu.name for gpu in GPUS]
    raise UserError(f"--gpu {name} is not one of {', '.join(names)} or cpu.{suggestion(name.upper(), names)}")
