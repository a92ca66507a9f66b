"""What a GPU machine with no network needs beside torch and transformers: `gather` it, and there `run` with it.

`run` installs into a temporary folder only what the machine lacks, and starts `benchmarks.peers.brief`. This file
imports nothing but the standard library before that.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
MOST_BYTES = 60e6
PIP = [sys.executable, "-m", "pip", "--quiet"]

_FROM_SOURCE = ["deepspeed"]  # as pure Python: none of its ops is needed
_WHEELS = [
    *("hjson", "platformdirs", "xopen", "isal", "zlib-ng", "backports.zstd", "xxhash"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"),
    *("wandb", "cwevals", "distro", "sniffio", "opentelemetry-api", "opentelemetry-sdk", "opentelemetry-proto"),
    *("opentelemetry-exporter-otlp-proto-common", "opentelemetry-semantic-conventions"),
    *("trl", "datasets", "dill", "multiprocess", "liger-kernel"),
]


def gather(kit, python, corpus):
    from transformers import AutoTokenizer

    from benchmarks.peers.inputs import PERSONA_CHAT, TOKENIZER

    shutil.rmtree(kit / "wheels", ignore_errors=True)
    pinned = ["--no-deps", "--constraint", ROOT / "constraints.txt"]
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("_2_28", "_2_17", "2014")]
    subprocess.run([*PIP, "wheel", *pinned, "--wheel-dir", kit / "wheels", *_FROM_SOURCE], check=True)
    for_machine = ["--only-binary=:all:", f"--python-version={python}", *platforms]
    subprocess.run([*PIP, "download", *pinned, *for_machine, "--dest", kit / "wheels", *_WHEELS], check=True)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(kit / "tokenizer")
    shutil.copyfile((corpus or PERSONA_CHAT) / "users.json", kit / "users.json")
    size = sum(path.stat().st_size for path in kit.rglob("*"))
    print(f"{kit}: {size / 1e6:.0f} MB")
    return size > MOST_BYTES


def is_installed(wheel):
    name, version, *_ = wheel.name.split("-")
    return any(each.version == version for each in metadata.distributions(name=name))


def run(kit, flags):
    missing = [wheel for wheel in (kit / "wheels").iterdir() if not is_installed(wheel)]
    with tempfile.TemporaryDirectory() as site:
        if missing:
            subprocess.run(
                [*PIP, "install", "--no-index", "--no-deps", "--no-compile", "--target", site, *missing], check=True
            )
        path = os.pathsep.join([site, str(ROOT), str(ROOT / ".package"), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        return subprocess.run([sys.executable, "-m", "benchmarks.peers.brief", kit, *flags], env=environment).returncode


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.kit", description=__doc__)
    parser.add_argument("action", choices=["gather", "run"])
    parser.add_argument("kit", type=Path, help="The folder of wheels, tokenizer and data.")
    parser.add_argument("--python", default="3.12", help="gather: the GPU machine's version.")
    parser.add_argument("--corpus", type=Path, help="gather: holds users.json.")
    arguments, flags = parser.parse_known_args()
    if arguments.action == "run":
        sys.exit(run(arguments.kit, flags))
    sys.exit(gather(arguments.kit, arguments.python, arguments.corpus) and "That is more than 60 MB.")


if __name__ == "__main__":
    main()
