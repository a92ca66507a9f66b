"""Importing libraries: those that are optional, and those that are large."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from shardtune.configs.errors import UserError

_EXTRA_OF_PACKAGE = {
    "bitsandbytes": "qlora",
    "datasets": "hub",
    "peft": "lora",
    "pillow": "vision",
    "pyarrow": "parquet",
    "s3fs": "s3",
    "tensorboard": "tensorboard",
}


def import_extra(module: str, purpose: str) -> ModuleType:
    """Import `module`, or say how to install it."""
    package = module.partition(".")[0].replace("PIL", "pillow")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs the package {package} (the extra `{_EXTRA_OF_PACKAGE[package]}`): pip install {package}"
        ) from error


@contextmanager
def importing() -> Iterator[None]:
    """The large libraries make millions of objects that stay. To seek garbage among them takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
