"""Optional dependencies."""

import importlib
from types import ModuleType

from shardtune.configs.errors import UserError

_EXTRA_OF_PACKAGE = {"datasets": "hub", "peft": "lora", "pyarrow": "parquet"}


def import_extra(module: str, purpose: str) -> ModuleType:
    """Import `module`, or say how to install it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs the package {package} (the extra `{_EXTRA_OF_PACKAGE[package]}`): pip install {package}"
        ) from error
